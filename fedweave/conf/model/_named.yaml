# Stands in for a torchvision name or an import path, which have no file of their own.
name: null
pretrained: null
size: null  # the side that the network sees
tune: null  # all, head or lora; all, unless the strategy needs head
rank: 4     # of LoRA
mean: null
std: null
fold: true
head: null
side_weight: 0.3  # of the loss of side heads, if it has any
args: {}
