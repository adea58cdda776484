# @package _global_
# FLamby's Fed-Heart-Disease (du Terrail et al., 2022). Its logistic regression has one logit. Ours
# has two, whose difference moves twice as far, so each rate is half of FLamby's.
defaults:
  - override /strategy: fedavg
  - override /dataset: table
  - override /partition: natural
  - override /model: linear

rounds: 15
validation: 0.0
dataset:
  label_column: disease
  client_column: hospital
  split_column: split
train:
  steps: 100
  batch_size: 4
  lr: 0.0005
  momentum: 0.0
