"""Runs a command against a two-node Ray cluster, and kills one node in mid-job. Only for a network namespace
with nothing but loopback, as Ray looks up outside addresses when it starts.

The job writes to `s3://bucket/out`, on a server in that namespace. Afterwards that is copied to the folder `out`.
"""

import os
import socket
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import psutil
from pyarrow import fs
from ray.cluster_utils import Cluster

from tests.support import s3
from tests.support.processes import notes, wait_until

if __name__ == "__main__":
    assert [name for _, name in socket.if_nameindex() if psutil.net_if_stats()[name].isup] == ["lo"]
    small = {"object_store_memory": 100 << 20, "node_ip_address": "127.0.0.1"}
    cluster = Cluster()
    with ExitStack() as stack:
        stack.callback(cluster.shutdown)
        os.mkdir("server")
        os.environ.update(s3.environment(stack.enter_context(s3.server("server"))))
        os.environ["CUDA_VISIBLE_DEVICES"] = "1,2"
        cluster.add_node(num_cpus=2, num_gpus=2, include_dashboard=False, **small)
        os.environ["CUDA_VISIBLE_DEVICES"] = "3"
        node = cluster.add_node(num_cpus=1, num_gpus=1, **small)
        raylet = psutil.Process(node.all_processes["raylet"][0].process.pid)
        job = subprocess.Popen([*sys.argv[1:], "--ray", cluster.address])
        wait_until(lambda: len(notes(Path("loads"))) == 3 and len(notes(Path("prepared"))) > 100, 90)
        assert job.poll() is None
        for process in [raylet, *raylet.children(recursive=True)]:
            process.kill()
        cluster.remove_node(node)
        print("status", job.wait(150))
        os.makedirs("out/_runs")
        fs.copy_files("s3://bucket/out", os.path.abspath("out"))
