name: dirichlet
alpha: 0.1
groups: 1
shift: turn_invert
