"""Real OpenSSH servers with other settings, and a proxy whose connections can be cut."""

import contextlib
import socket
import subprocess
import threading
from pathlib import Path

from support import SYSTEM_PATH, eventually


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


class Sshd:
    """The test cluster's sshd again, with a home, a login shell and a password of its own."""

    def __init__(self, slurm, directory, *, settings=(), shell="/bin/bash", path="/usr/bin:/bin", password=None):
        self.port, self.home, self.log = free_port(), directory / "home", directory / "log"
        self.home.mkdir(parents=True)
        base = Path(slurm.facts["sshd_config"]).read_text().splitlines()
        own = [f"ListenAddress 127.0.0.1:{self.port}", f"SetEnv HOME={self.home} PATH={path}", *settings]
        # The first value of a keyword wins.
        kept = [line for line in base if not line.startswith(("ListenAddress", "SetEnv"))]
        (directory / "config").write_text("\n".join(own + kept) + "\n")
        (directory / "passwd").write_text(
            f"root:x:0:0::{self.home}:{shell}\nsshd:x:999:65534::/run/sshd:/usr/sbin/nologin\n"
        )
        hashed = subprocess.check_output(["/usr/bin/perl", "-e", "print crypt(shift, '$6$salt')", password or "-"])
        (directory / "shadow").write_text(f"root:{hashed.decode()}:20000:0:99999:7:::\n")
        # In a mount namespace of its own, so the machine's accounts stay as they are.
        start = (
            "mount --bind passwd /etc/passwd && mount --bind shadow /etc/shadow && "
            f"exec /usr/sbin/sshd -D -f {directory}/config -E {self.log}"
        )
        command = ["/usr/bin/unshare", "--mount", "/bin/sh", "-c", start]
        self.process = subprocess.Popen(command, cwd=directory, env={"PATH": SYSTEM_PATH})
        eventually(lambda: self.log.exists() and "listening" in self.log.read_text())
        self.host_key = Path(slurm.facts["known_hosts"]).read_text().split(" ", 1)[1].strip()

    def logins(self):
        return self.log.read_text().count("Accepted ")

    def stop(self):
        self.process.terminate()
        self.process.wait()


class Proxy:
    """Forwards a loopback port, counting bytes. A tripwire cuts every connection, once."""

    def __init__(self, target):
        self._listener = socket.create_server(("127.0.0.1", 0))
        self._target, self._sockets = target, []
        self.port = self._listener.getsockname()[1]
        self.carried = {"up": 0, "down": 0}
        self.connections = self.cuts = 0
        self.tripwire = None  # A direction and a count of bytes.
        self.open = True
        threading.Thread(target=self._accept, daemon=True).start()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                near, _ = self._listener.accept()
                self.connections += 1
                if not self.open:
                    near.close()
                    continue
                far = socket.create_connection(("127.0.0.1", self._target))
                self._sockets += [near, far]
                for pipe in ((near, far, "up"), (far, near, "down")):
                    pipe[0].setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
                    threading.Thread(target=self._carry, args=pipe, daemon=True).start()

    def _carry(self, source, sink, direction):
        with contextlib.suppress(OSError), source:
            while data := source.recv(1 << 16):
                self.carried[direction] += len(data)
                if self.tripwire and self.tripwire[0] == direction and self.carried[direction] > self.tripwire[1]:
                    self.cut()
                sink.sendall(data)
            sink.shutdown(socket.SHUT_RDWR)

    def cut(self):
        self.tripwire, self.cuts = None, self.cuts + 1
        while self._sockets:
            with contextlib.suppress(OSError):
                self._sockets.pop().shutdown(socket.SHUT_RDWR)

    def stop(self):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()
        self.cut()
