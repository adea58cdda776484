name: cnn1d
pretrained: null
tune: null  # all, head or lora; all, unless the strategy needs head
rank: 4     # of LoRA
