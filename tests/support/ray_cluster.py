"""Two Ray nodes on loopback, the head without GPUs. Prints the address; ends with its input."""

import sys
import tempfile

from ray.cluster_utils import Cluster

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as short_path:  # for Ray's sockets
        cluster = Cluster()
        cluster.add_node(num_cpus=1, include_dashboard=False, temp_dir=short_path)
        cluster.add_node(num_cpus=1, num_gpus=2)  # Ray takes our word for them
        print(cluster.address, flush=True)
        sys.stdin.read()
        cluster.shutdown()
