name: file
path: null
groups: 1
shift: turn_invert
