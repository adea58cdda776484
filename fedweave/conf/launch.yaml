# The Hydra app whose launcher takes the runs of a sweep. Each job gets the name of one run.
defaults:
  - _self_
  - override hydra/hydra_logging: none
  - override hydra/job_logging: none

run: null

hydra:
  job:
    name: fedweave
  output_subdir: null
  sweep:
    subdir: .
