name: devices
size: 32       # each device brings its own images to this size
channels: 3
classes: null  # in label order; null takes those of the devices that are there at the start
devices: null  # null counts those that are there at the start; `clients` sets it
reading: 2     # 1 reads the data as fedweave 0.1 did
