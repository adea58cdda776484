# Stands in for timm:NAME and hf:REPO.
name: null
pretrained: null  # other weights than its own
size: null  # the side that the network sees; that of the images it was trained on
tune: null  # all, head or lora; all, unless the strategy needs head
rank: 4     # of LoRA
mean: null
std: null
