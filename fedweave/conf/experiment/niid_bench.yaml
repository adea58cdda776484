# @package _global_
# The setting of Flower's niid_bench baseline on Fashion-MNIST, after Li et al. (2022).
defaults:
  - override /strategy: fedavg
  - override /dataset: fashion_mnist
  - override /partition: dirichlet
  - override /model: lenet5

clients: 10
rounds: 50
validation: 0.0
partition:
  alpha: 0.5
model:  # inputs in [0, 1]
  mean: [0.0]
  std: [1.0]
train:
  epochs: 10
  batch_size: 64
  lr: 0.01
  momentum: 0.9
  weight_decay: 1.0e-5
