"""The README's code runs as it stands."""

import re

from support import ROOT


def test_the_readmes_code_runs(slurm, scripts, home):
    facts = slurm.facts
    (home / ".ssh").mkdir()
    (home / ".ssh/config").write_text(
        f"Host login\n HostName 127.0.0.1\n Port {facts['ssh_port']}\n User {facts['ssh_user']}\n"
        f" IdentityFile {facts['ssh_key']}\n UserKnownHostsFile {facts['known_hosts']}\n"
    )
    code = "\n".join(re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL))
    checks = "assert results == [simulate(seed) for seed in range(8)] and total == sum(range(100_000))"
    printed = scripts.run(f"{code}\n{checks}").stdout.splitlines()
    assert printed[0].startswith("0 ZeroDivisionError('division by zero') ZeroDivisionError")
    assert "[0.0, 1.0, 0.5]" in printed
    assert sorted(line.split()[0] for line in printed[-3:]) == ["0", "1", "2"]
