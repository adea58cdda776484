# @package _global_
# The HAR setting of GPFL (Zhang et al., 2023), which reports the best test round.
# This rate needs hundreds of rounds. Under strategy=gpfl, the authors have strategy.mu=1.
defaults:
  - override /strategy: fedavg
  - override /dataset: npz
  - override /partition: natural
  - override /model: har_cnn

rounds: 500
validation: 0.0
dataset:
  kind: signal
train:
  epochs: 1
  batch_size: 10
  lr: 0.01
  momentum: 0.0
  drop_last: true
eval:
  every: 5
