name: resnet18
pretrained: null
mean: null
std: null
fold: true  # false sends every weight, even the taps that meet only padding
norm: batch
