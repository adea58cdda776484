strategy:
  name: fedapa_prior
  server: fedweave.strategies.fedapa_prior.FedAPAPrior
  client: fedweave.strategies.fedapa_prior.FedAPAPriorClient
  smoothing: null
  dropout: null
  feature_penalty: null
  momentum: 0.75
  average: 0.8
  contrast: 0.01
  max_groups: 8
dataset:
  name: digits
  path: null
  train_limit: 240
  test_limit: 24
  size: 8
  channels: 1
  reading: 2
partition:
  name: iid
  groups: 2
  shift: turn_invert
model:
  name: tests.formats.network.Tiny
  pretrained: null
  norm: null
  mean: null
  std: null
  head: null
  args: {}
engine:
  name: local
  workers: 0
clients: 6
rounds: 2
seed: 0
participation: 1.0
validation: 0.25
deadline: null
train:
  epochs: 1
  batch_size: 4
  lr: 0.2
  momentum: 0.9
  weight_decay: 0.0
  max_grad_norm: null
  drop_last: false
  augment: false
  precision: float32
  compile: false
  native: false
eval:
  every: 1
  after_training: false
  sign_stability: false
device: cpu
threads: 1
cuda:
  graphs: null
  streams: null
quorum: 0.0
transfer: float32
privacy:
  noise_multiplier: null
  clip: 1.0
  delta: 1.0e-05
faults:
  dropout: 0.0
  corrupt: 0.0
  kind: sign_flip
  scale: 5.0
wandb:
  mode: disabled
  project: fedweave
  entity: null
  group: null
  name: null
out: /tmp/fedweave-formats/runs/hard_groups
