"""Keeps rivals that listen on every interface off the network."""

import fcntl
import os
import shutil
import socket
import struct
import subprocess
import sys


def isolate(*more_arguments: str) -> bool:
    """Restart in a network namespace if possible. Tell whether only loopback is up."""
    get_flags, set_flags, up = 0x8913, 0x8914, 1  # SIOCGIFFLAGS, SIOCSIFFLAGS, IFF_UP

    def flags(request: int, name: str, value: int = 0) -> int:
        with socket.socket() as probe:
            reply = fcntl.ioctl(probe, request, struct.pack("16sH22x", name.encode(), value))
        return int(struct.unpack("16sH22x", reply)[1])

    active = {name for _, name in socket.if_nameindex() if flags(get_flags, name) & up}
    if not active:
        flags(set_flags, "lo", flags(get_flags, "lo") | up)
    if active <= {"lo"}:
        return True
    for command in (["unshare", "-n"], ["unshare", "-rn"]) if shutil.which("unshare") else ():
        if subprocess.run([*command, "true"], capture_output=True, check=False).returncode == 0:
            os.execvp(command[0], [*command, sys.executable, *sys.argv, *more_arguments])
    return False
