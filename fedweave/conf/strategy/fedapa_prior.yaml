name: fedapa_prior
server: fedweave.strategies.fedapa_prior.FedAPAPrior
client: fedweave.strategies.fedapa_prior.FedAPAPriorClient
smoothing: null        # added to each class's count in a prior; each client fits it to its counts
dropout: null          # of the features; 0.5, or none under train.augment
feature_penalty: null  # λ, phased in over rounds 51 to 100; 1/64, or none under train.augment
momentum: 0.75         # β of a single group
average: 0.8           # ρ
contrast: 0.15         # of two camps' cosines, above which a group splits
max_groups: 8
