# @package _global_
# The recipe of `preset=full_size`.
defaults:
  - cifar10_squeezenet_cpu
  - _self_

rounds: 150
train:
  lr: 0.02
  precision: bf16
