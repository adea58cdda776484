# @package _global_
# The recipe for a CPU, with the CIFAR stem and more rounds.
defaults:
  - cifar10_squeezenet_cpu
  - _self_

model:
  stem: cifar
rounds: 300
