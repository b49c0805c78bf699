"""What is particular to SSH: logging in, odd accounts, dropped links and the mirror."""

import os
import pty
import re
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest
import work
from ssh_support import Proxy, Sshd, free_port
from support import eventually, over_ssh

import slurmfun
from slurmfun import State
from slurmfun import _loop as loop
from slurmfun._site import link


@pytest.fixture
def laptop(shared_slurm, without_slurm, home):
    """A machine with no Slurm, and a ~/.ssh that the test fills in."""
    (home / ".ssh").mkdir()
    return home / ".ssh"


@pytest.fixture
def sshd(shared_slurm, laptop, tmp_path):
    """Starts a server whose login profile finds Slurm, and names it in ~/.ssh/config."""
    servers = []

    def start(alias, *lines, key=True, **settings):
        servers.append(server := Sshd(shared_slurm, tmp_path / alias, **settings))
        (server.home / ".bash_profile").write_text(f"export SLURM_CONF={shared_slurm.facts['slurm_conf']}\n")
        entry = ["HostName 127.0.0.1", f"Port {server.port}", "User root", f"UserKnownHostsFile {laptop}/known_hosts"]
        entry += [f"IdentityFile {shared_slurm.facts['ssh_key']}"] * key
        with open(laptop / "config", "a") as config, open(laptop / "known_hosts", "a") as known:
            print(f"Host {alias}", *entry, *lines, sep="\n  ", file=config)
            print(f"[127.0.0.1]:{server.port} {server.host_key}", file=known)
        return server

    yield start
    for server in servers:
        server.stop()


@pytest.fixture
def proxy(shared_slurm, laptop, tmp_path):
    proxy = Proxy(shared_slurm.facts["ssh_port"])
    known = Path(shared_slurm.facts["known_hosts"]).read_text()
    (laptop / "known_hosts").write_text(known.replace(str(shared_slurm.facts["ssh_port"]), str(proxy.port)))
    ssh = shared_slurm.ssh | {"port": proxy.port, "known_hosts": str(laptop / "known_hosts")}
    proxy.cluster = lambda: slurmfun.Cluster(shared_slurm.host, ssh=ssh, workdir=tmp_path / "runs", poll_interval=1)
    yield proxy
    proxy.stop()


def test_an_alias_with_a_jump_host_and_an_agent(sshd, shared_slurm, tmp_path, monkeypatch):
    agent = subprocess.Popen(["/usr/bin/ssh-agent", "-D", "-a", "agent"], stdout=subprocess.DEVNULL)
    try:
        eventually((tmp_path / "agent").exists)
        monkeypatch.setenv("SSH_AUTH_SOCK", "agent")
        subprocess.run(["/usr/bin/ssh-add", "-q", shared_slurm.facts["ssh_key"]], check=True)
        gate, login = sshd("gate", key=False), sshd("login", "ProxyJump gate", key=False)
        with slurmfun.Cluster("login") as cluster:
            runs = [cluster.options(mem="100M").map(work.square, [n]) for n in range(10)]
            assert [run.result() for run in runs] == [[n * n] for n in range(10)]
    finally:
        agent.terminate()
        agent.wait()
    assert (gate.logins(), login.logins()) == (1, 1)
    assert (login.home / ".slurmfun" / runs[0].id).is_dir()


def test_an_unknown_or_changed_host_key_is_refused_with_the_fix(sshd, laptop, shared_slurm):
    server = sshd("login")
    another_key = Path(shared_slurm.facts["ssh_key"] + ".pub").read_text()
    for known in ("", f"[127.0.0.1]:{server.port} {another_key}"):
        (laptop / "known_hosts").write_text(known)
        with pytest.raises(slurmfun.ConnectError, match=r"unknown or has changed.*`ssh login`.*ssh-keygen -R"):
            slurmfun.Cluster("login").submit(abs, 1).result()
    assert server.logins() == 0


def test_a_refused_login_and_a_closed_port_fail_at_once(sshd):
    sshd("login", key=False)
    with pytest.raises(slurmfun.ConnectError, match=r"Permission denied.*ssh-add"):
        slurmfun.Cluster("login").runs()
    for ssh in ({"port": free_port()}, f"ssh -F /dev/null -p {free_port()}", {"prot": 22}):
        with pytest.raises(slurmfun.ConnectError, match=r"cannot connect to 127\.0\.0\.1"):
            slurmfun.Cluster("127.0.0.1", ssh=ssh).map(abs, [1]).submitted()
        with pytest.raises(slurmfun.ConnectError, match="cannot connect"):
            slurmfun.Cluster("127.0.0.1", ssh=ssh).job(1).wait()
    with pytest.raises(slurmfun.OptionError, match="the host must be"):
        slurmfun.Cluster("-oProxyCommand=true")


def converse(code, dialogue):
    """Run a program on a terminal, answering its prompts."""
    terminal, its_end = pty.openpty()
    command = ["/usr/bin/setsid", "--ctty", "--wait", sys.executable, "-c", f"import slurmfun\n{code}"]
    with subprocess.Popen(command, stdin=its_end, stdout=its_end, stderr=its_end) as program:
        os.close(its_end)
        screen = ""
        for prompt, answer in dialogue:
            start = len(screen)
            while prompt not in screen[start:]:
                screen += os.read(terminal, 1000).decode()
            os.write(terminal, f"{answer}\n".encode())
    os.close(terminal)
    assert program.returncode == 0
    return screen


def test_a_password_is_asked_for_and_never_shown(sshd):
    sshd("login", key=False, password="sesame", settings=["AuthenticationMethods password", "PermitRootLogin yes"])
    code = "print('got', slurmfun.Cluster('login', progress=False).submit(abs, -7).result())"
    assert "sesame" not in converse(code, [("password: ", "wrong"), ("password: ", "sesame"), ("got 7", "")])


def test_a_proxy_command_can_prompt_on_the_terminal(sshd, laptop):
    settings = ["AuthenticationMethods password", "PermitRootLogin yes"]
    sshd("gate", "PubkeyAuthentication no", password="sesame", settings=settings)
    sshd("login", f"ProxyCommand ssh -F {laptop}/config -W %h:%p gate")
    code = "print('runs:', slurmfun.Cluster('login').runs())"
    assert "sesame" not in converse(code, [("password: ", "sesame"), ("runs: []", "")])


def test_a_one_time_code_is_asked_for(laptop, tmp_path):
    """OpenSSH needs PAM for this, so the server here is asyncssh's, in front of a real shell."""
    code = """
import asyncio, asyncssh, subprocess
class TwoFactor(asyncssh.SSHServer):
    def kbdint_auth_supported(self): return True
    def get_kbdint_challenge(self, *_): return "", "Open your app.", "", [("Code: ", False)]
    def validate_kbdint_response(self, user, responses): return responses == ["123456"]
async def shell(session):
    pipes = dict.fromkeys(["stdin", "stdout"], subprocess.PIPE)
    bash = await asyncio.create_subprocess_exec("/bin/bash", env={"PATH": "/usr/bin", "HOME": "."}, **pipes)
    await session.redirect(stdin=bash.stdin, stdout=bash.stdout)
    await bash.wait()
async def main():
    key = asyncssh.generate_private_key("ssh-ed25519")
    server = await asyncssh.create_server(
        TwoFactor, "127.0.0.1", 0, server_host_keys=[key], process_factory=shell, encoding=None
    )
    ssh = {"port": server.get_port(), "known_hosts": ([key.convert_to_public()], [], [])}
    async with slurmfun.Cluster("127.0.0.1", ssh=ssh) as cluster:
        print("runs:", await cluster.runs_async())
asyncio.run(main())
"""
    assert "Open your app." in converse(code, [("Code: ", "123456"), ("runs: []", "")])


def test_the_systems_ssh_uses_an_open_control_master(sshd, laptop):
    server = sshd("login", "ControlPath master")
    ssh = f"ssh -F {laptop}/config"
    with subprocess.Popen([*ssh.split(), "-M", "-N", "login"]) as master:
        try:
            eventually(Path("master").exists)
            with slurmfun.Cluster("login", ssh=ssh) as cluster:
                assert cluster.map(work.square, range(3)).result() == [0, 1, 4]
        finally:
            master.terminate()
    assert server.logins() == 1


@pytest.mark.parametrize("ssh", [None, "ssh -F {}/config"])
@pytest.mark.parametrize("shell", ["/bin/bash", "/bin/tcsh", "/usr/bin/fish"])
def test_a_noisy_login_shell_with_slurm_only_in_its_profile(sshd, shared_slurm, laptop, tmp_path, shell, ssh):
    (bare := tmp_path / "bare").mkdir()
    server, conf = sshd("login", shell=shell, path=bare), shared_slurm.facts["slurm_conf"]
    noise = "echo 'Welcome! 12 jobs are waiting'; /usr/bin/printf 'no newline'\n"
    for name in (".bashrc", ".cshrc"):
        (server.home / name).write_text(noise)
    (server.home / ".bash_profile").write_text(f"{noise}export PATH=/usr/bin SLURM_CONF={conf}\n")
    (server.home / ".login").write_text(f"{noise}setenv PATH /usr/bin\nsetenv SLURM_CONF {conf}\n")
    (fish := server.home / ".config/fish").mkdir(parents=True)
    (fish / "config.fish").write_text(f"{noise}status is-login; and set -gx PATH /usr/bin\nset -gx SLURM_CONF {conf}\n")
    cluster = slurmfun.Cluster("login", ssh=ssh and ssh.format(laptop), setup="export NOTE='a!b'")
    assert cluster.submit(lambda: (os.environ["SHELL"], os.environ["NOTE"])).result() == (shell, "a!b")


@pytest.fixture
def old_login_node(sshd, tmp_path):
    """Its PATH has Slurm and a `python3` that says it is 3.6. This gives the directory that is its whole PATH."""
    (tools := tmp_path / "old-tools").mkdir()
    for tool in Path("/usr/bin").iterdir():
        if not tool.name.startswith("python"):
            (tools / tool.name).symlink_to(tool)
    (tools / "python3").write_text(
        '#!/bin/sh\ncode=$3; shift 3; exec /usr/bin/python3 -c "import sys; sys.version_info = (3, 6); $code" "$@"\n'
    )
    (tools / "python3").chmod(0o755)
    with open(sshd("login").home / ".bash_profile", "a") as profile:
        profile.write(f"PATH={tools}\n")
    return tools


@pytest.fixture
def container(tmp_path):
    """A command like `apptainer exec image python`, whose Python is new enough but does not find Slurm."""
    (tmp_path / "container").write_text('#!/bin/sh\nPATH=/nowhere INSIDE=yes exec /usr/bin/python3 "$@"\n')
    return f"sh {tmp_path}/container"


def test_a_login_node_whose_own_python_is_too_old_uses_the_named_one(old_login_node, tmp_path):
    (good := tmp_path / "login/home/good").symlink_to("/usr/bin/python3")
    assert slurmfun.Cluster("login", python="~/good").submit(lambda: sys.executable).result() == str(good)


@pytest.mark.parametrize("found", ["by its version", "after setup"])
def test_the_helper_finds_a_python_outside_the_jobs_container(old_login_node, container, found):
    if found == "by its version":
        (old_login_node / "python3.11").symlink_to("/usr/bin/python3")
    setup = "set -eu; PATH=$PATH:/usr/bin" if found == "after setup" else ""
    cluster = slurmfun.Cluster("login", python=container, setup=setup)
    assert cluster.submit(os.getenv, "INSIDE").result() == "yes"


@pytest.mark.parametrize("ssh", [None, "ssh -F {}/config"])
def test_without_a_usable_python_the_error_says_what_is_needed(old_login_node, container, laptop, ssh):
    for python, reason in (("python3", r"It is Python 3\.6"), (container, "It does not find sbatch")):
        with pytest.raises(slurmfun.ConnectError, match=rf"(?s){reason}.*needs Python 3\.8 or later.*setup="):
            slurmfun.Cluster("login", ssh=ssh and ssh.format(laptop), python=python).runs()


@over_ssh
def test_a_wrong_interpreter_is_an_error_before_anything_is_queued(place, tmp_path):
    (tmp_path / "old").write_text('#!/bin/sh\nshift 2; exec python3 -c "import sys; sys.version_info = (3, 6); $1"\n')
    for python, words in (
        (f"sh {tmp_path}/old", r"is Python 3\.6, but .* by Python 3\.1"),
        ("nopython", "cannot run nopython"),
    ):
        run = place.cluster.map(abs, [1], python=python)
        with pytest.raises(slurmfun.SetupError, match=words):
            run.submitted()
        assert run.jobs == []
    assert place.cluster.runs() == []
    assert "No module named 'rich'" in str(place.cluster.submit(__import__("rich").get_console).exception())


@over_ssh
def test_a_driver_that_cannot_see_the_cluster_at_all(place, scripts):
    """In a mount namespace of its own. Warnings are errors, as a user should see none."""
    place.workdir.mkdir()
    blind = [
        "/usr/bin/unshare",
        "--mount",
        "sh",
        "-c",
        f'/usr/bin/mount -t tmpfs tmpfs {place.workdir} && exec "$@"',
        "sh",
    ]
    code = f"""
        import shutil
        assert "asyncssh" not in sys.modules and shutil.which("sbatch") is None
        run = cluster.map(work.fail_on_odd, [0, 2], workers=1)
        print(run.result(), run.calls[0].job.log(tail=1), os.listdir({str(place.workdir)!r}))
    """
    done = scripts.run(
        code, place=place, prefix=blind, env={"PYTHONWARNINGS": "error::UserWarning,error::DeprecationWarning"}
    )
    assert (done.stdout, done.stderr) == ("[0, 2] working on 2\n []\n", "")


@pytest.mark.parametrize("moment", ["upload", "waiting", "download"])
def test_a_dropped_link_is_resumed_and_each_byte_comes_once(proxy, stage, moment, caplog):
    size = 40 << 20
    blob = os.urandom(size)
    proxy.tripwire = {"upload": ("up", size // 2), "download": ("down", size // 2)}.get(moment)
    run = proxy.cluster().map(lambda x: stage.hold(x) and blob, [1])
    eventually(lambda: stage.runs(0) and run.state == State.running)
    if moment == "waiting":
        proxy.open = False
        proxy.cut()
        eventually(lambda: proxy.connections > 3)
        assert run.state == State.running
        proxy.open = True
    stage.open()
    assert run.result() == run.result() == [blob]
    assert (proxy.cuts, stage.counts(1), len(run.jobs)) == (1, [1], 1)
    assert size < proxy.carried["down"] < size * 1.25
    assert caplog.text.count("lost the connection") == 1


def test_a_link_that_drops_during_sbatch_doubles_nothing(sshd, stage, wrap, tmp_path):
    server = sshd("login")
    with open(server.home / ".bash_profile", "a") as profile:
        profile.write(f"PATH={wrap.directory}:$PATH\n")
    # The wrapper's parent is the helper, and the helper's is this connection's sshd.
    wrap("sbatch", "kill -9 $(cut -d' ' -f4 /proc/$PPID/stat); sleep 1")
    run = slurmfun.Cluster("login").map(stage.count, range(3))
    assert run.result() == [0, 1, 2]
    assert (stage.counts(3), len(run.jobs), len(wrap.calls("sbatch")), server.logins()) == ([1, 1, 1], 3, 1, 2)


def test_round_trips_do_not_grow_with_the_jobs(proxy, stage, monkeypatch):
    def requests_in_a_tick(jobs):
        run = proxy.cluster().map(stage.wait, range(jobs), hold=True, poll_interval=None).submitted()
        eventually(lambda: run.jobs[-1].reason == "JobHeldUser")
        follower, counts, request = run._ref.run._supervisor._follower, [], link._Connection.request
        tick = follower._tick

        def count(*args):
            if counts:
                counts[-1] += 1
            return request(*args)

        with monkeypatch.context() as patch:
            patch.setattr(link._Connection, "request", count)
            patch.setattr(follower, "_tick", lambda **keywords: counts.append(0) or tick(**keywords))
            while len(counts) <= 6:
                loop.block(run._ref.run.next_tick())
        run.cancel()
        run.delete()
        return min(counts[:5])

    assert requests_in_a_tick(300) == requests_in_a_tick(1) == 2


def test_after_the_last_mirror_a_run_opens_with_no_connection(proxy, tmp_path):
    class Failure(Exception):
        pass

    def step(x):
        print("said", x)
        if x == 1:
            raise Failure
        return x

    with proxy.cluster() as cluster:
        whole, partly = (
            cluster.map(step, xs, name=name).wait() for name, xs in (("whole", [0, 2]), ("partly", [0, 1]))
        )
    record = (partly.path / "mirrored.json").stat()
    proxy.open, before = False, proxy.connections
    run = proxy.cluster().attach(whole.id)
    assert (run.result(), run.calls[1].job.log(), run.jobs[0].state) == ([0, 2], "said 2\n", State.finished)
    assert run.stats().rows()[0]["max_rss"] > 0
    assert proxy.connections == before
    for handle in (partly, proxy.cluster().attach("partly")):
        with handle as run:
            pass
        assert [type(item) for item in run.result(return_exceptions=True)] == [int, Failure]
    assert (partly.path / "mirrored.json").stat().st_mtime_ns == record.st_mtime_ns
    proxy.open = True
    assert run.resubmit(fn=abs).result() == [0, 1]
    with proxy.cluster() as cluster:
        run.stats()
        record = (partly.path / "mirrored.json").stat()
        assert cluster.attach("partly").stats().rows()
    assert (partly.path / "mirrored.json").stat().st_mtime_ns == record.st_mtime_ns
    shutil.rmtree(tmp_path / "runs")  # As a site purges its scratch space.
    assert proxy.cluster().attach("partly").result() == [0, 1]


def test_an_idle_executor_has_its_mirror_complete_and_needs_no_connection(proxy, monkeypatch):
    monkeypatch.setattr("slurmfun._workspace.shutdown._SENDING_SECONDS", None)
    with proxy.cluster() as cluster:
        executor = cluster.executor(keep=True, name="idle")
        assert executor.submit(abs, -1).result() == 1
        run = cluster.attach("idle")
        eventually((run.path / "mirrored.json").exists)
        run.stats()
        proxy.open = False
        proxy.cut()
        executor.shutdown()
    assert run.result() == [1]
    proxy.open = True


def test_an_older_runs_mirror_does_not_stand_in_for_the_newest(proxy):
    with proxy.cluster().options(name="fits") as cluster:
        older = cluster.map(abs, [1]).wait()
        older.stats()
        time.sleep(1)  # Ids tell the time to the second.
        newest = cluster.map(abs, [2], hold=True).submitted()
    assert older.id.rpartition("-")[0] < newest.id.rpartition("-")[0]
    proxy.open = False
    assert proxy.cluster().attach(older.id).result() == [1]
    with pytest.raises(slurmfun.ConnectError):
        proxy.cluster().attach("fits")
    proxy.open = True


@over_ssh
def test_a_damaged_mirror_does_not_keep_results_from_the_user(place):
    with place.cluster as cluster:
        run = cluster.map(bytes, [1, 3 << 20]).wait()
    assert [(run.path / name).exists() for name in ("mirrored.json", "ledger/000001.json")] == [True, True]
    (run.path / "ledger/000001.json").write_text("")
    assert place.new_cluster().attach(run.id).result() == [bytes(1), bytes(3 << 20)]
    run.stats()
    journals = list(run.path.glob("journals/*/*"))
    shutil.rmtree(run.path, ignore_errors=True)
    assert [journal.exists() for journal in journals] == [False, False]
    assert run.result() == [bytes(1), bytes(3 << 20)]


@over_ssh
@pytest.mark.parametrize("fault", ["File exists|Not a directory", "No space left"])
def test_a_mirror_that_fails_warns_and_fails_nothing(place, home, mount, caplog, fault):
    if fault == "No space left":
        mount("home/.slurmfun", "/usr/bin/mount", "-t", "tmpfs", "-o", "size=2m", "tmpfs")
    else:
        (home / ".slurmfun").write_text("in the way")
    run = place.cluster.map(bytes, [1, 5 << 20])
    assert run.result() == [bytes(1), bytes(5 << 20)]
    assert {job.wait().state for job in run.jobs} == {State.finished}
    run.stats()
    assert len(re.findall(f"cannot mirror.*({fault})", caplog.text)) == caplog.text.count("cannot mirror") == 1


@over_ssh
def test_attach_from_a_second_laptop_and_on_the_login_node(place, scripts, stage, tmp_path):
    scripts.run(
        f"cluster.map(lambda x: 1 / work.Stage({str(stage.path)!r}).hold(x), range(3), name='far')", place=place
    )
    stage.open()
    second = "print(cluster.attach('far').wait().resubmit(fn=str).result())"
    assert scripts.run(second, place=place, env={"HOME": str(tmp_path / "second")}).stdout == "['0', 1.0, 0.5]\n"
    there = f"print(slurmfun.Cluster(workdir={str(place.workdir)!r}).attach('far').result())"
    assert scripts.run(there, env=place.slurm.environment).stdout == "['0', 1.0, 0.5]\n"
