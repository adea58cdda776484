name: fedapa_prior
server: fedweave.strategies.fedapa_prior.FedAPAPrior
client: fedweave.strategies.fedapa_prior.FedAPAPriorClient
lr: 5.0                # η, of the scores; at 0 this is fedprior
goodwill: 0.02         # added to the evidence, so that peers stay together where there is none
smoothing: null        # added to each class's count in a prior; each client fits it to its counts
dropout: null          # of the features; 0.5, or none under train.augment
feature_penalty: null  # λ, phased in over rounds 51 to 100; 1/64, or none under train.augment
momentum: 0.75         # β of a client that draws on all others
average: 0.8           # ρ
blend: null            # b; each client fits it to its validation images
