"""Each line of an OpenSSH configuration is followed, or is refused with a message that names it."""

import shutil
import subprocess
from pathlib import Path

import asyncssh
import pytest
from ssh_support import Proxy, Sshd
from support import eventually

import slurmfun

KEY, KNOWN = "IdentityFile {key}", "UserKnownHostsFile {known}"


class Laptop:
    """Writes ~/.ssh/config for the test cluster's sshd. Its lines may use the names in `values`."""

    def __init__(self, facts, directory):
        self.directory = directory
        self.values = {
            "dir": directory,
            "key": facts["ssh_key"],
            "known": facts["known_hosts"],
            "port": facts["ssh_port"],
            "host_key": Path(facts["known_hosts"]).read_text().split(" ", 1)[1].strip(),
            "other_key": Path(facts["ssh_key"] + ".pub").read_text().strip(),
        }

    def write(self, name, *lines, end="\n"):
        (self.directory / name).write_text("".join(line.format_map(self.values) + end for line in lines))

    def configure(self, *lines, end="\n"):
        self.write("config", *lines, "Host *", "HostName 127.0.0.1", "Port {port}", "BatchMode yes", end=end)

    def cluster(self, ssh=None):
        return slurmfun.Cluster("login", ssh=ssh, workdir=self.directory / "runs", poll_interval=1)

    def logs_in(self, ssh=None):
        with self.cluster(ssh) as cluster:
            return cluster.runs() == []

    def refusal(self, ssh=None):
        with pytest.raises(slurmfun.ConnectError, match='ssh="ssh"') as caught:
            self.logs_in(ssh)
        return str(caught.value)

    def place_of(self, keyword, number):
        return f"{keyword} in {self.directory}/config, line {number}"


@pytest.fixture
def laptop(shared_slurm, without_slurm, home, monkeypatch):
    (system := home / ".ssh/system").mkdir(parents=True)
    monkeypatch.setattr("slurmfun._site.ssh_config.SYSTEM_DIRECTORY", str(system))
    return Laptop(shared_slurm.facts, home / ".ssh")


@pytest.fixture
def agent(laptop, monkeypatch):
    """An agent that holds the key. Only the public half is in ~/.ssh."""
    with subprocess.Popen(["/usr/bin/ssh-agent", "-D", "-a", "agent"], stdout=subprocess.DEVNULL) as process:
        try:
            eventually(Path("agent").exists)
            monkeypatch.setenv("SSH_AUTH_SOCK", "agent")
            subprocess.run(["/usr/bin/ssh-add", "-q", laptop.values["key"]], check=True)
            laptop.write("in_agent.pub", "{other_key}")
            yield
        finally:
            process.terminate()


@pytest.fixture
def gates(laptop):
    """Two more ports that lead to the same sshd, and count their connections."""
    gates = [Proxy(laptop.values["port"]) for _ in range(2)]
    laptop.values |= {"first": gates[0].port, "second": gates[1].port}
    laptop.write("known_hosts", "[127.0.0.1]:{port},[127.0.0.1]:{first},[127.0.0.1]:{second} {host_key}")
    yield gates
    for gate in gates:
        gate.stop()


@pytest.mark.parametrize(
    "lines",
    [
        ["IdentityFile {dir}/missing"],
        ["IdentityFile {key}.pub", "CertificateFile {dir}/missing", "IdentitiesOnly yes"],
        ["RemoteCommand echo 100%% welcome", "RequestTTY force"],
        ["StrictHostKeyChecking accept-new", "CheckHostIP yes", "UpdateHostKeys yes"],
        ["ControlMaster auto", "ControlPath {dir}/%C", "ControlPersist 10m", "AddKeysToAgent yes", "UseKeychain yes"],
        ["ForwardAgent yes", "ForwardX11 yes", "ForwardX11Trusted yes", "Compression yes", "LogLevel ERROR"],
        ["ServerAliveInterval 1m", "ServerAliveCountMax 0", "ConnectTimeout 1m30s", "RekeyLimit default none"],
        ["HostKeyAlgorithms +ssh-rsa", "PubkeyAcceptedKeyTypes +ssh-rsa", "Ciphers ^aes256-ctr"],
        ["IgnoreUnknown Fancy*", "FancyFeature yes", "Host other", "Nonsense yes"],
        ["ProxyJump none # It's direct.", "ProxyCommand false", "PKCS11Provider none"],
        ["hostNAME=LocalHost # The login node.", 'PORT = "{port}"', "TCPKeepAlive YES # Why not?"],
        ["Match localnetwork 192.0.2.0/24", "ForwardX11 yes"],
    ],
    ids=lambda lines: lines[0].split()[0],
)
def test_harmless_lines_do_not_stop_the_login(laptop, lines):
    laptop.configure(*lines, "Host login", KEY, KNOWN)
    assert laptop.logs_in()


def test_windows_line_ends_and_a_relative_include(laptop):
    laptop.write("cluster one.conf", "Match originalhost login", KEY, KNOWN, end="\r\n")
    laptop.configure("Include *.conf missing", end="\r\n")
    assert laptop.logs_in()


def test_the_default_files_and_a_system_configuration_like_red_hats(laptop):
    laptop.configure()
    shutil.copy(laptop.values["key"], laptop.directory / "id_ed25519")
    laptop.write("system/ssh_known_hosts", "damaged", "[127.0.0.1]:{port} {host_key}")
    laptop.write("system/ssh_config", "Match final all", "Include policy", "GSSAPIAuthentication yes")
    laptop.write(
        "system/policy",
        "Ciphers aes256-gcm@openssh.com,chacha20-poly1305@openssh.com,aes256-ctr",
        "MACs hmac-sha2-256-etm@openssh.com,umac-128-etm@openssh.com",
        "GSSAPIKexAlgorithms gss-curve25519-sha256-",
        "KexAlgorithms mlkem768x25519-sha256,curve25519-sha256",
        "PubkeyAcceptedAlgorithms sk-ssh-ed25519@openssh.com,ssh-ed25519,ssh-ed25519-cert-v01@openssh.com",
        "CASignatureAlgorithms ecdsa-sha2-nistp256,sk-ssh-ed25519@openssh.com,ssh-ed25519",
        "RequiredRSASize 2048",
    )
    assert laptop.logs_in()
    laptop.write("system/policy", "Ciphers 3des-cbc")
    assert f"Ciphers in {laptop.directory}/system/policy, line 1" in laptop.refusal()


def test_every_default_that_openssh_prints_is_accepted(laptop):
    laptop.configure(KEY, KNOWN)
    printed = subprocess.check_output(["ssh", "-G", "-F", laptop.directory / "config", "login"], text=True)
    # OpenSSH prints "no limit" as a zero, which asyncssh does not take.
    (laptop.directory / "config").write_text(printed.replace("rekeylimit 0 0", "rekeylimit default none"))
    assert laptop.logs_in()


@pytest.mark.parametrize(
    "line",
    ["BindInterface eth7", "Nonsense yes", "Port many", "TCPKeepAlive maybe", 'User "open', "IdentityFile %Z", "User"],
)
def test_a_line_that_cannot_be_followed_is_named(laptop, line):
    laptop.configure(KEY, KNOWN, line)
    assert laptop.place_of(line.split()[0], 3) in laptop.refusal()


def test_a_command_that_wants_the_offered_key_and_a_revocation_list_are_named(laptop):
    revoke = ["/usr/bin/ssh-keygen", "-q", "-k", "-f", laptop.directory / "revoked", laptop.values["key"] + ".pub"]
    subprocess.run(revoke, check=True)
    for line in ("KnownHostsCommand /bin/echo %t", "RevokedHostKeys {dir}/revoked"):
        laptop.configure(KEY, KNOWN, line)
        assert laptop.place_of(line.split()[0], 3) in laptop.refusal()


def test_an_untestable_match_and_endless_loops_are_named(laptop):
    for lines in (["Match localnetwork 192.0.2.0/24", "User other"], ["Include config"], ["ProxyJump login"]):
        laptop.configure(KEY, KNOWN, *lines)
        assert laptop.place_of(lines[0].split()[0], 3) in laptop.refusal()


@pytest.mark.parametrize("checking", ["yes", "no", "accept-new"])
@pytest.mark.parametrize(
    "files", ["none", "/dev/null", "{dir}/missing", "{dir}/changed", "{dir}/revoked", "{dir}/other"]
)
def test_no_configuration_turns_the_host_key_check_off(laptop, files, checking):
    laptop.write("changed", "[127.0.0.1]:{port} {other_key}")
    laptop.write("revoked", "127.0.0.1 {host_key}", "@revoked [127.0.0.1]:{port} {host_key}")
    laptop.write("other", "other, {host_key}")
    laptop.configure(KEY, f"UserKnownHostsFile {files}", f"StrictHostKeyChecking {checking}")
    refusal = laptop.refusal()
    assert "host key is unknown or has changed" in refusal
    assert laptop.place_of("StrictHostKeyChecking", 3) in refusal


def test_only_an_explicit_argument_turns_the_host_key_check_off(laptop):
    laptop.configure(KEY, "UserKnownHostsFile none")
    assert laptop.logs_in({"known_hosts": None})
    assert laptop.logs_in({"options": asyncssh.SSHClientConnectionOptions(known_hosts=None)})
    assert "host key" in laptop.refusal({"options": asyncssh.SSHClientConnectionOptions()})


def test_other_sources_of_host_keys(laptop):
    laptop.write("aliases", "cluster {host_key}")
    subprocess.run(["/usr/bin/ssh-keygen", "-q", "-H", "-f", laptop.directory / "aliases"], check=True)
    laptop.configure(KEY, "UserKnownHostsFile ~/missing %d/.ssh/aliases", "HostKeyAlias Cluster")
    assert laptop.logs_in()
    laptop.configure(KEY, "UserKnownHostsFile none", "KnownHostsCommand /bin/echo %H {host_key}")
    assert laptop.logs_in()
    laptop.write("revoked", "{host_key}")
    laptop.configure(KEY, KNOWN, "RevokedHostKeys {dir}/revoked")
    assert laptop.place_of("RevokedHostKeys", 3) in laptop.refusal()


@pytest.mark.parametrize("hosts", ["localhost", "other,[LocalHost]:{port}", "[local*]:*,!other"])
def test_the_forms_of_a_name_in_known_hosts(laptop, hosts):
    laptop.write("known_hosts", "# A comment.", "|1|damaged {host_key}", "* ssh-rsa damaged", hosts + "\t{host_key} é")
    laptop.configure(KEY, "HostName localhost")
    assert laptop.logs_in()


def test_a_host_certificate_needs_its_authority_on_record(laptop, shared_slurm, tmp_path):
    authority, key = (asyncssh.generate_private_key("ssh-ed25519") for _ in range(2))
    (tmp_path / "key").touch(mode=0o600)
    key.write_private_key(tmp_path / "key")
    authority.generate_host_certificate(key, "login", principals=["127.0.0.1"]).write_certificate(tmp_path / "cert")
    settings = [f"HostKey {tmp_path}/key", f"HostCertificate {tmp_path}/cert"]
    server = Sshd(shared_slurm, tmp_path / "server", settings=settings)
    try:
        laptop.configure(KEY, f"Port {server.port}")
        laptop.write("known_hosts", "@cert-authority 127.* " + authority.export_public_key().decode())
        assert laptop.logs_in()
        laptop.write("known_hosts", "@cert-authority 127.* {other_key}")
        assert "host key" in laptop.refusal()
    finally:
        server.stop()


def test_a_public_key_file_selects_a_key_in_the_agent(laptop, agent):
    for only in ("yes", "no"):
        laptop.configure(KNOWN, "IdentityFile {dir}/in_agent.pub", f"IdentitiesOnly {only}")
        assert laptop.logs_in()


def test_the_agent_is_not_used_when_the_configuration_forbids_it(laptop, agent):
    for line in ("IdentitiesOnly yes", "IdentityAgent none"):
        laptop.configure(KNOWN, "IdentityFile {dir}/missing", line)
        assert laptop.place_of(line.split()[0], 3) in laptop.refusal()


def test_a_key_with_a_passphrase_needs_the_agent_or_the_argument(laptop, agent):
    asyncssh.read_private_key(laptop.values["key"]).write_private_key(
        laptop.directory / "locked", "pkcs8-pem", "sesame"
    )
    laptop.configure(KNOWN, "IdentityFile {dir}/locked")
    assert laptop.logs_in()
    assert laptop.logs_in({"agent_path": None, "passphrase": "sesame"})
    assert "ssh-add" in laptop.refusal({"agent_path": None})


def test_variables_reach_the_login(laptop, shared_slurm, tmp_path, monkeypatch):
    monkeypatch.setenv("NOTE_SENT", "sent")
    monkeypatch.setenv("NOTE_KEPT", "kept")
    server = Sshd(shared_slurm, tmp_path / "server", settings=["AcceptEnv NOTE_*"])
    try:
        (server.home / ".bash_profile").write_text('echo "$NOTE_SENT,$NOTE_KEPT,$NOTE_SET" > ~/seen\n')
        laptop.write("known_hosts", "127.0.0.1 {host_key}")
        laptop.configure(KEY, f"Port {server.port}", "SendEnv NOTE_SENT NOTE_KEPT -*KEPT", 'SetEnv NOTE_SET="a b"')
        assert laptop.logs_in()
    finally:
        server.stop()
    assert (server.home / "seen").read_text() == "sent,,a b\n"


def test_several_jump_hosts_are_each_used_once(laptop, gates):
    laptop.configure(KEY, "Host login", "ProxyJump one,root@two:{second} # Two hops.", "Host one", "Port {first}")
    assert laptop.logs_in()
    assert [gate.connections for gate in gates] == [1, 1]


def test_a_dropped_jump_host_is_reconnected(laptop, gates):
    laptop.configure(KEY, "Host login", "ProxyJump one:{first}")
    with laptop.cluster() as cluster:
        cluster.runs()
        gates[0].cut()
        assert cluster.runs() == []
    assert gates[0].connections == 2


@pytest.mark.parametrize("hop", ["one", "two"])
@pytest.mark.parametrize("ssh", [None, {"known_hosts": None}])
def test_the_key_of_each_jump_host_is_checked(laptop, gates, hop, ssh):
    laptop.configure(KEY, "Host login", "ProxyJump one:{first},two:{second}", f"Host {hop}", "UserKnownHostsFile none")
    assert f"through the jump host {hop}: its host key is unknown" in laptop.refusal(ssh)


def test_a_proxy_command_runs_in_a_shell_and_the_key_behind_it_is_checked(laptop, gates):
    laptop.write("gate", KEY, "UserKnownHostsFile {dir}/known_hosts")
    proxy = "ProxyCommand ssh -F $HOME/.ssh/gate -p {first} -W %h:%p 127.0.0.1 2>/dev/null"
    laptop.configure(KEY, proxy)
    assert laptop.logs_in()
    assert gates[0].connections == 1
    laptop.configure(KEY, proxy, "UserKnownHostsFile none")
    assert "host key" in laptop.refusal()
    laptop.configure(KEY, "ProxyCommand false")
    assert laptop.place_of("ProxyCommand", 2) in laptop.refusal()


def test_arguments_win_over_the_configuration(laptop):
    laptop.configure(KEY, KNOWN, "Port 1", "User nobody", "ProxyCommand false")
    assert laptop.logs_in({"port": laptop.values["port"], "username": "root", "proxy_command": None})


def test_the_systems_ssh_replaces_a_remote_command(laptop):
    laptop.configure(KEY, KNOWN, "RemoteCommand echo welcome", "RequestTTY force")
    with laptop.cluster(f"ssh -F {laptop.directory}/config") as cluster:
        assert cluster.submit(abs, -1).result() == 1
