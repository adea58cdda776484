name: squeezenet
pretrained: null
mean: null
std: null
fold: true
