name: flwr_datasets
partitioner: IidPartitioner
args: {}
groups: 1
shift: turn_invert
