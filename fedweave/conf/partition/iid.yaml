name: iid
groups: 1
shift: turn_invert
