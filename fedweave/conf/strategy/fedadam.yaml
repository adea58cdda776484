name: fedadam
server: fedweave.strategies.flower_rules.FedAdam
client: fedweave.strategies.fedavg.FedAvgClient
lr: 0.01
beta_1: 0.9
beta_2: 0.99
tau: 0.001
bias_correction: true  # as Flower has; the paper has none
