# @package _global_
# Sized for a CPU.
defaults:
  - override /strategy: fedper
  - override /dataset: cifar10
  - override /partition: dirichlet
  - override /model: resnet18

clients: 20
rounds: 40
train:
  epochs: 1
  batch_size: 64
  lr: 0.05
  schedule: cosine
  weight_decay: 0.0005
  max_grad_norm: 2.0
  augment: true
eval:
  every: 5
