name: resnet18
pretrained: null
size: null  # the side that the network sees
tune: null  # all, head or lora; all, unless the strategy needs head
rank: 4     # of LoRA
mean: null
std: null
fold: true  # false sends every weight, even the taps that meet only padding
norm: batch
stem: imagenet  # or cifar, which does not shrink the image at the start
