"""Starts two Ray nodes on loopback, prints their address and their raylets' process ids, and waits.

python ray_cluster.py SCRATCH [GPUS ON EACH NODE] [PORT FOR RAY CLIENT]
"""

import sys

from ray._private.node import Node
from ray.cluster_utils import Cluster


def main(scratch, gpus=0, client_port=None):
    # The head's API server runs even with the dashboard and usage statistics off, and asks cloud metadata addresses.
    assert Node.start_api_server
    Node.start_api_server = lambda *arguments, **options: None
    cluster = Cluster()
    node = {"node_ip_address": "127.0.0.1", "num_cpus": 1, "num_gpus": int(gpus), "dashboard_agent_listen_port": 0}
    node |= {"object_store_memory": 80 << 20, "plasma_directory": scratch}
    head = {"include_dashboard": False, "no_monitor": True, "ray_client_server_port": client_port and int(client_port)}
    nodes = [cluster.add_node(**node, **head), cluster.add_node(**node)]
    print(cluster.address, *(node.all_processes["raylet"][0].process.pid for node in nodes), flush=True)
    sys.stdin.read()


if __name__ == "__main__":
    main(*sys.argv[1:])
