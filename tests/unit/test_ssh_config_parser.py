"""The lines that apply to a host are the ones that `ssh -G` finds."""

import re
import shutil
import subprocess

import pytest

from slurmfun._site.ssh_config import HostConfig

CONFIGURATIONS = {
    "the first value wins": "Host log*\nUser a\nHost *\nUser b\nPort 2",
    "negated patterns": "Host * !login\nUser a\nHost l?gin other\nPort 2",
    "brackets are not special": "Host [l]ogin\nUser a",
    "letter case": "HOST Login\nuSeR a\nHost login\nHostName Node.Example\nMatch HOST node.EXAMPLE\nPort 2",
    "comments": "Host other # login\nUser a\nHost login # it's ours\nUser b#c # d\n  # Port 2",
    "quotes and equals signs": 'Host="login"\nUser = "a b"\nPort\t=2\nHostName=\'node\'',
    "Windows line ends": "Host login\r\nUser a\r\n\r\nPort 2\r\n",
    "a token in HostName": "HostName %h.example\nMatch host login.example\nUser a\nMatch originalhost login\nPort 2",
    "Match user": "User a\nMatch user b,a !host other\nPort 2\nMatch !user a\nHostName node",
    "Match exec": 'Match exec "test %n = login"\nUser a\nMatch !exec false\nPort 2\nMatch exec false\nHostName node',
    "Match final": "Host node\nPort 2\nHost login\nHostName node\nMatch final host node\nUser a",
    "Match canonical": "Match canonical\nUser a\nMatch all\nPort 2",
    "Include in order": "Include {dir}/*.conf {dir}/missing\nUser c\nHostName node",
    "Include under a Host": "Host other\nInclude {dir}/1.conf\nHost login\nInclude {dir}/2.conf\nHostName node",
}
SINCE_OPENSSH_8_7 = {"comments", "quotes and equals signs"}


def openssh_version():
    printed = subprocess.check_output(["ssh", "-V"], stderr=subprocess.STDOUT, text=True)
    return tuple(map(int, re.search(r"(\d+)\.(\d+)", printed).groups()))


@pytest.mark.skipif(not shutil.which("ssh"), reason="OpenSSH is not installed")
@pytest.mark.parametrize("alias", ["login", "Login", "other"])
@pytest.mark.parametrize("name", CONFIGURATIONS)
def test_a_configuration_is_read_as_openssh_reads_it(name, alias, tmp_path):
    if name in SINCE_OPENSSH_8_7 and openssh_version() < (8, 7):
        pytest.skip("This OpenSSH does not read single quotes, or comments after a value.")
    (tmp_path / "1.conf").write_text("Host login\nUser a\n")
    (tmp_path / "2.conf").write_text("User b\nPort 2\nHost nobody\n")
    (path := tmp_path / "config").write_text(CONFIGURATIONS[name].format(dir=tmp_path))
    printed = subprocess.check_output(["ssh", "-G", "-T", "-F", path, alias], text=True)
    theirs = dict(line.partition(" ")[::2] for line in printed.splitlines())
    ours = HostConfig(alias, [str(path)], None, None)
    assert (ours.hostname, ours.user, str(ours.port)) == (theirs["hostname"], theirs["user"], theirs["port"])
