name: cnn4
pretrained: null
mean: null
std: null
fold: true
