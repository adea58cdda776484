name: npz
path: null
kind: null           # image or signal; null takes images, unless the arrays can only be signals
train_limit: null
test_limit: null
size: null           # a side, or [height,width]; null keeps their size, or chooses one
channels: null       # 1 or 3; null takes 1 if all images are grey
test_share: 0.2      # set aside if the source has no test examples
skip_corrupt: false
exact_names: null    # whether Cat and cat are two classes
pixel_range: null    # [black,white]
group_column: null   # the array of each example's subject; null looks for one such as patient
ignore: null         # columns, arrays or files that the reader asks about, and that are of no use
