"""A Ray cluster on this machine, which talks to nothing else.

By default Ray finds its own address by routing towards a public server, posts usage reports, and
probes cloud metadata addresses unless a bootstrap file is in the home folder.
"""

import contextlib
import os
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil

RAY = [sys.executable, "-m", "ray.scripts.scripts"]
QUIET = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9/",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
}


class LocalCluster:
    def __init__(self, folder):
        Path(folder, "ray_bootstrap_config.yaml").write_text("max_workers: 0\n")
        self.environment = QUIET | {"HOME": str(folder), "RAY_TMPDIR": str(folder)}
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            self.port = probe.getsockname()[1]
        self.address, self.nodes = f"127.0.0.1:{self.port}", []

    def add_node(self, cpus):
        head = "--head", f"--port={self.port}", "--include-dashboard=false"
        flags = [f"--address={self.address}"] if self.nodes else [*head]
        flags += [f"--num-cpus={cpus}", "--num-gpus=0", "--object-store-memory=80000000"]
        flags += ["--node-ip-address=127.0.0.1", "--min-worker-port=0", "--max-worker-port=0"]
        node = subprocess.Popen(
            [*RAY, "start", "--block", "--dashboard-agent-listen-port=0", *flags],
            env=os.environ | self.environment | {"PYTHONUNBUFFERED": "1"},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        self.nodes.append(node)
        assert any("--block" in line for line in node.stdout), "the node did not start"

    def kill_node(self, index):
        """With all that runs on it, as a power cut would."""
        with contextlib.suppress(psutil.NoSuchProcess):
            root = psutil.Process(self.nodes[index].pid)
            for process in [root, *root.children(recursive=True)]:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()
        self.nodes[index].wait(10)
        self.nodes[index].stdout.close()


@contextlib.contextmanager
def started(*cpus):
    """One node for each number. Whoever joins it needs its `environment` too."""
    with tempfile.TemporaryDirectory(prefix="ray", ignore_cleanup_errors=True) as folder:
        cluster = LocalCluster(folder)
        try:
            for count in cpus:
                cluster.add_node(count)
            yield cluster
        finally:
            for index in reversed(range(len(cluster.nodes))):
                if cluster.nodes[index].returncode is None:
                    cluster.kill_node(index)
