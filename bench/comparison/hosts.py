"""Two network namespaces as two hosts, and the link between them."""

import contextlib
import ctypes
import os
import subprocess
import time
from collections.abc import Iterator
from typing import NamedTuple

from .cells import MeasureError
from .lab import run, started

INTERFACE = "link0"
NETWORK = "192.0.2"
CLONE_NEWNET, CLONE_NEWNS = 0x40000000, 0x20000
# The ports from which a capped host dials. Each has a class of its own.
PORTS = range(40000, 40256)


class Host(NamedTuple):
    holder: int  # The process that keeps the namespace alive.
    address: str

    @property
    def prefix(self) -> list[str]:
        """What runs a command there."""
        return ["nsenter", f"--net=/proc/{self.holder}/ns/net"]

    def shell(self, script: str) -> None:
        run([*self.prefix, "sh", "-ec", script])

    def enter(self) -> None:
        """Moves this thread there, and those that it starts."""
        libc = ctypes.CDLL(None, use_errno=True)
        with open(f"/proc/{self.holder}/ns/net") as namespace:
            if libc.setns(namespace.fileno(), CLONE_NEWNET) or libc.unshare(CLONE_NEWNS):
                raise OSError(ctypes.get_errno(), "cannot enter a network namespace")
        # UCX finds interfaces in sysfs, which shows those of the namespace that mounted it.
        run(["sh", "-ec", "mount --make-rprivate /; mount -t sysfs sysfs /sys"])

    def use_congestion_control(self, name: str) -> None:
        self.shell(f"ip route replace {NETWORK}.0/24 dev {INTERFACE} congctl {name}")

    def cap(self, link_megabits: int, flow_megabits: int) -> None:
        """Limits all that it sends, and each connection that it dials."""
        htb = "htb quantum 65536 burst 256k cburst 256k"
        lines = [
            f"qdisc add dev {INTERFACE} root handle 1: htb",
            f"class add dev {INTERFACE} parent 1: classid 1:1 {htb} rate {link_megabits}mbit",
        ]
        for port in PORTS:
            rates = f"rate {link_megabits / len(PORTS)}mbit ceil {flow_megabits}mbit"
            match = f"u32 match ip sport {port} 0xffff flowid 1:{port:x}"
            lines.append(f"class add dev {INTERFACE} parent 1:1 classid 1:{port:x} {htb} {rates}")
            lines.append(f"filter add dev {INTERFACE} parent 1: protocol ip prio 1 {match}")
        self.shell(f"echo {PORTS[0]} {PORTS[-1]} >/proc/sys/net/ipv4/ip_local_port_range")
        self.shell("tc -batch - <<END\n" + "\n".join(lines) + "\nEND")


@contextlib.contextmanager
def namespace(address: str) -> Iterator[Host]:
    # It ends with this process, however that ends.
    command = ["setpriv", "--pdeathsig", "KILL", "unshare", "--net", "sleep", "infinity"]
    with started(command) as holder:
        while is_here(holder):
            time.sleep(0.01)
        yield Host(holder.pid, address)


def is_here(holder: "subprocess.Popen[str]") -> bool:
    with contextlib.suppress(OSError):
        if holder.poll() is None:
            return os.readlink(f"/proc/{holder.pid}/ns/net") == os.readlink("/proc/self/ns/net")
    raise MeasureError(f"cannot make a network namespace: {holder.communicate()[1].strip()}")


@contextlib.contextmanager
def two_hosts() -> Iterator[tuple[Host, Host]]:
    """Joined by a link with jumbo frames, as in a cloud, and to nothing else."""
    with namespace(f"{NETWORK}.1") as near, namespace(f"{NETWORK}.2") as far:
        near.shell(f"ip link add {INTERFACE} type veth peer name {INTERFACE} netns {far.holder}")
        for host in (near, far):
            host.shell(
                f"ip link set lo up; ip address add {host.address}/24 dev {INTERFACE}; "
                f"ip link set {INTERFACE} mtu 9000 up"
            )
        for host in (near, far):
            host.shell(f"until ip link show {INTERFACE} | grep -q 'state UP'; do sleep 0.05; done")
        yield near, far
