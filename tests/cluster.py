"""A Ray cluster on this machine, which talks to nothing else.

By default Ray finds its own address by routing towards a public server, posts usage reports, and
probes cloud metadata addresses unless a bootstrap file is in the home folder.
"""

import contextlib
import json
import os
import secrets
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil

QUIET = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9/",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_AUTH_MODE": "token",
    "RAY_AUTH_TOKEN": secrets.token_hex(16),
}
KEEPER = """
import json, sys
from ray.cluster_utils import Cluster
cluster, options = Cluster(), {"object_store_memory": 80_000_000, "include_dashboard": False}
nodes = [cluster.add_node(num_cpus=int(cpus), **options) for cpus in sys.argv[1:]]
raylets = {node.node_id: node.all_processes["raylet"][0].process.pid for node in nodes}
print(json.dumps([cluster.address, raylets]), flush=True)
sys.stdin.read()
"""


class LocalCluster:
    def __init__(self, keeper, environment):
        self.environment = environment
        """Whoever joins needs these variables too."""
        self.address, self._raylets = json.loads(keeper.stdout.readline())

    def kill_a_node(self):
        """With all that runs on it, as a power cut would. Not the head, and not this process's."""
        import ray

        # With all nodes on one machine, Ray may attach us to any of them.
        own = ray.get_runtime_context().get_node_id()
        kill_family([pid for node, pid in self._raylets.items() if node != own][-1])


def kill_family(pid):
    root = psutil.Process(pid)
    for process in [root, *root.children(recursive=True)]:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()


@contextlib.contextmanager
def on_this_machine():
    """The environment variables for a process that starts Ray."""
    with tempfile.TemporaryDirectory(prefix="ray", ignore_cleanup_errors=True) as folder:
        Path(folder, "ray_bootstrap_config.yaml").write_text("max_workers: 0\n")
        yield QUIET | {"HOME": folder, "RAY_TMPDIR": folder}


@contextlib.contextmanager
def started(*cpus):
    """One node for each number."""
    with on_this_machine() as environment:
        command = [sys.executable, "-c", KEEPER, *map(str, cpus)]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        with subprocess.Popen(command, env=os.environ | environment, **pipes) as keeper:
            try:
                yield LocalCluster(keeper, environment)
            finally:
                kill_family(keeper.pid)
