name: fedapa_plus
server: fedweave.strategies.fedapa_plus.FedAPAPlus
client: fedweave.strategies.fedper.FedPerClient
lr: 2.0           # η
threshold: 0.15   # τ
self_weight: 0.1  # μ
boost: 1.0        # β
