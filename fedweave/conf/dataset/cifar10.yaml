name: cifar10
path: null
train_limit: null
test_limit: null
size: null
channels: null
reading: 2  # 1 reads the data as fedweave 0.1 did
