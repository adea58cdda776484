name: natural
groups: 1
shift: turn_invert
