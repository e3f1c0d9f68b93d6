"""Run a study on two Ray nodes and kill one partway. Start it in a network namespace of its own."""

import fcntl
import os
import signal
import socket
import struct
import subprocess
import sys
import time
from pathlib import Path

BIN = Path(sys.executable).parent
_SET_FLAGS, _UP = 0x8914, 1


def node(scratch, *options):
    """In another folder than the driver's, so that it cannot import the user's modules."""
    command = [BIN / "ray", "start", "--block", "--num-cpus=1", "--disable-usage-stats", *options]
    command += ["--object-store-memory=200000000"]
    return subprocess.Popen(command, cwd=scratch, start_new_session=True, stdout=subprocess.PIPE)


def kill(process):
    import psutil

    for each in [*psutil.Process(process.pid).children(recursive=True), process]:
        os.kill(each.pid, signal.SIGKILL)


if __name__ == "__main__":
    config, scratch = sys.argv[1:]
    assert [name for _, name in socket.if_nameindex() if name.startswith(("e", "w"))] == []
    fcntl.ioctl(socket.socket(), _SET_FLAGS, struct.pack("16sH22x", b"lo", _UP))
    import ray  # noqa: F401  (it brings psutil)

    head = ["--head", "--port=6390", "--include-dashboard=false", f"--temp-dir={scratch}"]
    nodes = [node(scratch, *head, "--node-ip-address=127.0.0.2")]
    try:
        nodes.append(node(scratch, "--address=127.0.0.2:6390", "--node-ip-address=127.0.0.3"))
        for each in nodes:
            assert any(b"Ray runtime started" in line for line in each.stdout)
        with subprocess.Popen([BIN / "armory", "run", config]) as run:
            while len(list(Path(scratch).glob("worker-*"))) < 2 and run.poll() is None:
                time.sleep(0.05)
            kill(nodes.pop())
        sys.exit(run.returncode)
    finally:
        for each in nodes:
            kill(each)
