name: mlp
pretrained: null
size: null  # the side that the network sees of an image
tune: null  # all, head or lora; all, unless the strategy needs head
rank: 4     # of LoRA
mean: null
std: null
