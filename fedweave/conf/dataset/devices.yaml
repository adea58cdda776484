name: devices
kind: null     # image, table or signal; null follows the devices
size: null     # each device brings its own images to it; null follows their own sizes
channels: 3
classes: null  # in label order; null takes those of the devices that are there at the start
devices: null  # null counts those that are there at the start; `clients` sets it
