name: pathological
classes_per_client: 2
groups: 1
shift: turn_invert
