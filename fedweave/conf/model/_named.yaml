# Stands in for a torchvision name or an import path, which have no file of their own.
name: null
pretrained: null
mean: null
std: null
fold: true
head: null
args: {}
