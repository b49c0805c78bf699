"""Driving the cluster over SSH."""

import os
import shlex
import subprocess
import sys
import time
import zlib
from pathlib import Path
from typing import Any

from _private_cluster import PrivateCluster

from benchmarks import races, usage, work


def far_away(calls: int, round_trip: float) -> dict[str, float]:
    cluster = _cluster()
    command = [sys.executable, "-m", "benchmarks.proxy", str(cluster.ssh["port"]), str(round_trip)]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as proxy:
        try:
            assert proxy.stdout
            port = int(proxy.stdout.readline())
            host_key = Path(cluster.ssh["known_hosts"]).read_text().partition(" ")[2]
            (known_hosts := Path("known_hosts").absolute()).write_text(f"[127.0.0.1]:{port} {host_key}")
            return races.trivial("slurmfun", calls, **_login(cluster, port=port, known_hosts=str(known_hosts)))
        finally:
            proxy.kill()


def large_result(size: int) -> dict[str, float]:
    """From the function's return in the job to the value in the driver: storing, mirroring and unpickling."""
    import slurmfun

    memory = f"{200 + (2 * size >> 20)}M"
    data, checksum, returned = slurmfun.Cluster(**_login(_cluster()), mem=memory).submit(work.noise, size).result()
    seconds = time.time() - returned
    assert (len(data), zlib.crc32(data)) == (size, checksum)
    return {"seconds": seconds}


def scp(size: int) -> dict[str, float]:
    cluster, (data, checksum, _) = _cluster(), work.noise(size)
    (original := Path("original").absolute()).write_bytes(data)
    facts = cluster.facts
    login = ["-P", str(facts["ssh_port"]), "-i", facts["ssh_key"], "-o", f"UserKnownHostsFile={facts['known_hosts']}"]
    began = time.perf_counter()
    subprocess.run(["scp", "-Bq", "-F", "none", *login, f"{cluster.host}:{original}", "copy"], check=True)
    seconds = time.perf_counter() - began
    assert zlib.crc32(Path("copy").read_bytes()) == checksum
    return {"seconds": seconds}


def upload(contender: str, size: int) -> dict[str, float]:
    """Through the system's ssh, from the call until the file is stored and verified. Nothing has read it before."""
    cluster, checksum, original = _cluster(), 0, Path("original").absolute()
    with original.open("wb") as file:
        for start in range(0, size, 1 << 20):
            checksum = zlib.crc32(piece := os.urandom(min(1 << 20, size - start)), checksum)
            file.write(piece)
        os.fsync(file.fileno())
    facts = cluster.facts
    login = ["-F", "none", "-i", facts["ssh_key"], f"-oPort={facts['ssh_port']}"]
    login.append(f"-oUserKnownHostsFile={facts['known_hosts']}")
    began = time.perf_counter()
    if contender == "scp":
        subprocess.run(["scp", "-Bq", *login, original, f"{cluster.host}:{original}.copy"], check=True)
        seconds = time.perf_counter() - began
        assert work.checksum_of(f"{original}.copy") == checksum
    else:
        import slurmfun

        far = slurmfun.Cluster(**_login(cluster) | {"ssh": shlex.join(["ssh", *login])})
        call = far.submit(work.checksum_of, slurmfun.File(original))
        call.run.submitted()
        seconds = time.perf_counter() - began
        assert call.result() == checksum
    return {"seconds": seconds, "megabytes": usage.peak_megabytes()}


def second_map(packages: str | None, library: str) -> dict[str, float]:
    """Until Slurm has accepted a map in a new process, after an earlier process has made the same one."""
    code = f"""if True:
        import time, numpy, slurmfun, {library}
        began = time.perf_counter()
        run = slurmfun.Cluster(**{_login(_cluster())!r}).map(numpy.square, [3], packages={packages!r}).submitted()
        print(time.perf_counter() - began)
        assert run.result() == [9]
    """
    first, second = (float(subprocess.check_output([sys.executable, "-c", code])) for _ in range(2))
    return {"first": first, "seconds": second}


def _cluster() -> PrivateCluster:
    return PrivateCluster(Path(os.environ["SLURM_CONF"]).parent)


def _login(cluster: PrivateCluster, **ssh: Any) -> dict[str, Any]:
    """The jobs get the same interpreter as on the login node, so that only the link differs."""
    return {"host": cluster.host, "ssh": cluster.ssh | ssh, "python": sys.executable, "workdir": os.path.abspath("far")}
