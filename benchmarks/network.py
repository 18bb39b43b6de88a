"""A cluster across three hosts, with a delay, partitions and a lost node. It must run as root.

python benchmarks/network.py [WORD...]

The hosts are network namespaces with no route out. The first is Ray's head, and the second trains.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import common
import namespaces

import paceline as pl

sys.path.append(str(common.HERE.parent / "tests"))
import cluster

DELAY, LONGEST_SECONDS = 0.025, 400
HEAD, TRAINER, OTHER = range(3)
SETTINGS = {"env": common.env("Synthetic"), "env_kwargs.sleep": 0.005, "envs": 6}
SETTINGS |= {"steps": 12_288, "rollout_steps": 1024, "report_every": 1024}
FAULTS = {  # The host that is cut off, and for how long. After None, it is powered off.
    "no fault": (OTHER, 0),
    "a node is cut off for 10 s": (OTHER, 10),
    "the trainer is cut off for 10 s": (TRAINER, 10),
    "a node is cut off for good": (OTHER, LONGEST_SECONDS),
    "a node is lost": (OTHER, None),
    "the trainer is cut off for good": (TRAINER, LONGEST_SECONDS),
    "the head is lost": (HEAD, None),
}
# Ray is told each host's address, since the quiet settings stop it from looking that up. They also
# rule out `ray start`, so nodes are started as Ray's own tests start them.
NODE = """
import pathlib, sys, threading
from ray._private import node, parameter
own, head, ready = sys.argv[1:]
options = parameter.RayParams(
    node_ip_address=own, gcs_address=head or None, num_cpus=1, num_gpus=0, node_manager_port=0,
    object_store_memory=80_000_000, include_dashboard=False,
)
pathlib.Path(ready).write_text(node.Node(options, head=not head).gcs_address)
threading.Event().wait()
"""
JOIN_AND_TRAIN = """
import sys, ray
from paceline.cli.main import main
ray.init(sys.argv.pop(1), _node_ip_address=sys.argv.pop(1), log_to_driver=False)
main()
"""


def wait_until(condition: Callable[[], object], seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.1)
    return bool(condition())


def start_ray(hosts: list[namespaces.Host], folder: Path, environment: dict) -> str:
    """Returns the head's address."""
    head = ""
    for host in hosts:
        ready = folder / host.address
        command = [sys.executable, "-c", NODE, host.address, head, ready]
        node = host.start(command, env=environment)
        wait_until(lambda ready=ready, node=node: ready.exists() or node.poll() is not None, 120)
        head = ready.read_text()
    return head


def train_through(fault: tuple[int, float | None], folder: Path) -> tuple[dict | None, float]:
    """The summary, if one was written, and the seconds from the fault to the trainer's exit."""
    out, (victim, seconds) = folder / "run", fault
    with cluster.on_this_machine() as quiet, namespaces.hosts(3, DELAY) as hosts:
        environment = os.environ | quiet | {"PYTHONUNBUFFERED": "1"}
        addresses = start_ray(hosts, folder, environment), hosts[TRAINER].address
        flags = [*common.flags("--set", SETTINGS), "--cluster", "auto", "--out", out]
        command = [sys.executable, "-c", JOIN_AND_TRAIN, *addresses, "train", *flags]
        trainer = hosts[TRAINER].start(command, env=environment, stdout=subprocess.DEVNULL)

        def has_exited() -> bool:
            return trainer.poll() is not None

        def is_under_way() -> bool:
            return has_exited() or (
                (out / "status.json").exists() and pl.status(out)["steps"] > 3000
            )

        wait_until(is_under_way, LONGEST_SECONDS)
        began, hosts[victim].is_cut_off = time.monotonic(), seconds != 0
        if seconds is None:
            hosts[victim].power_off()
        else:
            wait_until(has_exited, seconds)
            hosts[victim].is_cut_off = False
        wait_until(has_exited, began + LONGEST_SECONDS - time.monotonic())
        took = time.monotonic() - began if has_exited() else float("inf")
    summary = out / "summary.json"
    return json.loads(summary.read_text()) if summary.exists() else None, took


def main() -> None:
    verdicts = common.Verdicts()
    with tempfile.TemporaryDirectory() as folder:
        alone = common.train(Path(folder), *common.flags("--set", SETTINGS))["weights_sha256"]
    for name, fault in common.selected(FAULTS).items():
        with tempfile.TemporaryDirectory() as folder:
            summary, seconds = train_through(fault, Path(folder))
            saved = pl.status(Path(folder, "run"))["checkpoint_steps"]
        if summary is None:
            verdicts.add(False, f"{name}: no summary after {seconds:.0f} s, saved at {saved}")
            continue
        is_same, is_finished = summary["weights_sha256"] == alone, summary["status"] == "finished"
        is_whole = is_same if is_finished and not summary["restarts"] else saved == summary["steps"]
        text = (
            f"{name}: {summary['status']} {seconds:.0f} s later, saved at step {saved:,}, "
            f"{summary['restarts']} restarts, {'the same' if is_same else 'other'} weights"
        )
        verdicts.add(is_whole and seconds < LONGEST_SECONDS and (is_same or fault[1] != 0), text)
    verdicts.exit()


if __name__ == "__main__":
    main()
