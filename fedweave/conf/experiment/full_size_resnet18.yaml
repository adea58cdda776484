# @package _global_
# The recipe of `preset=full_size`.
defaults:
  - cifar10_resnet18_cpu
  - _self_

rounds: 30
train:
  precision: bf16
