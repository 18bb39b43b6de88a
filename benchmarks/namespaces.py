"""Hosts in Linux network namespaces, joined by a network with a delay and no route out.

Each host has only loopback and a TUN device. This process forwards the packets between those
devices, so it needs neither a bridge nor netem. It must run as root.
"""

import contextlib
import fcntl
import os
import queue
import select
import socket
import struct
import subprocess
import threading
import time
from collections.abc import Iterator
from pathlib import Path

import psutil

_TUNSETIFF, _TUN_WITHOUT_HEADER = 0x400454CA, 0x1001
_DESTINATION = slice(16, 20)  # In an IPv4 header.
_MTU = 9000


class Host:
    def __init__(self, number: int) -> None:
        self.address, self.is_cut_off = f"10.77.0.{number}", False
        self._processes = [subprocess.Popen(["unshare", "--net", "sleep", "infinity"])]
        self._namespace, deadline = Path(f"/proc/{self._processes[0].pid}/ns/net"), time.time() + 10
        while self._namespace.readlink() == Path("/proc/self/ns/net").readlink():
            assert time.time() < deadline, "unshare has not made a namespace"
            time.sleep(0.01)
        self.device, name = os.open("/dev/net/tun", os.O_RDWR), f"paceline{number}"
        fcntl.ioctl(
            self.device, _TUNSETIFF, struct.pack("16sH", name.encode(), _TUN_WITHOUT_HEADER)
        )
        subprocess.run(
            ["ip", "link", "set", name, "netns", str(self._processes[0].pid)], check=True
        )
        links = "link set lo up", f"link set {name} mtu {_MTU} up"
        for words in *links, f"address add {self.address}/24 dev {name}":
            assert not self.start(["ip", *words.split()]).wait(10)

    def start(self, command: list, **options) -> subprocess.Popen:
        words = ["nsenter", f"--net={self._namespace}", *map(str, command)]
        self._processes.append(subprocess.Popen(words, **options))
        return self._processes[-1]

    def power_off(self) -> None:
        """No packet leaves it any more, and all that was started on it is killed."""
        self.is_cut_off = True
        for process in (x for x in self._processes if x.poll() is None):
            for child in psutil.Process(process.pid).children(recursive=True):
                with contextlib.suppress(psutil.NoSuchProcess):
                    child.kill()
            process.kill()
            process.wait(10)


@contextlib.contextmanager
def hosts(count: int, delay: float) -> Iterator[list[Host]]:
    """Each packet takes `delay` seconds. Those from or to a host that `is_cut_off` are dropped."""
    made = [Host(number) for number in range(1, count + 1)]
    by_device = {host.device: host for host in made}
    by_address = {socket.inet_aton(host.address): host for host in made}
    in_flight, is_over = queue.SimpleQueue(), threading.Event()

    def receive() -> None:
        while not is_over.is_set():
            for device in select.select(by_device, [], [], 0.1)[0]:
                packet = os.read(device, _MTU)
                target = by_address.get(packet[_DESTINATION])
                if target and not (target.is_cut_off or by_device[device].is_cut_off):
                    in_flight.put((time.monotonic() + delay, target.device, packet))
        in_flight.put(None)

    def deliver() -> None:
        for due, device, packet in iter(in_flight.get, None):
            time.sleep(max(0, due - time.monotonic()))
            os.write(device, packet)

    threads = [threading.Thread(target=work, daemon=True) for work in (receive, deliver)]
    for thread in threads:
        thread.start()
    try:
        yield made
    finally:
        is_over.set()
        for thread in threads:
            thread.join(10)
        for host in made:
            host.power_off()
            os.close(host.device)
