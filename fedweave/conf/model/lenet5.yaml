name: lenet5
pretrained: null
size: null  # the side that the network sees
tune: null  # all, head or lora; all, unless the strategy needs head
rank: 4     # of LoRA
mean: null
std: null
fold: true
