name: lenet5
pretrained: null
mean: null
std: null
fold: true
