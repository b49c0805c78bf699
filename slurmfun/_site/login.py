"""The shell text that turns an SSH session into a helper.

It takes two steps. `REMOTE_COMMAND` starts the user's login shell, whose profile may be what puts Slurm on PATH. That
shell then reads `first_line` from its input, which finds a Python and starts the helper in it.
"""

from shlex import quote

from slurmfun._options import with_env

READY = b"\0slurmfun is ready\n"

# It first announces itself, because start-up files may print anything, and then runs the source that it is sent.
BOOT = (
    "import sys, marshal; sys.path[:] = filter(None, sys.path); "
    f"sys.stdout.buffer.write({READY!r}); sys.stdout.flush(); exec(marshal.load(sys.stdin.buffer))"
)

# sshd would start a login shell by itself, but fish reads its input to the end before it runs any of it. So fish only
# reads its start-up files, and leaves the input to bash. The text means the same to sh, csh and fish.
REMOTE_COMMAND = (
    """exec /bin/sh -c 'case "$SHELL" in *fish) exec "$SHELL" -l -c "exec /bin/bash --norc";; esac; """
    """test -x "$SHELL" || SHELL=/bin/sh; exec "$SHELL" -l'"""
)

STUCK_ADVICE = (
    "A start-up file there may be waiting for input, or may start another shell such as fish. "
    "Let it do that only in an interactive shell."
)
NO_PYTHON = (
    "slurmfun needs Python 3.8 or later on the login node, where it can run sbatch. A Python inside a container "
    "usually cannot. Load one with setup=..., put one on PATH in your login profile, or name one with python=..."
)

# The argument is the path of sbatch, if the login shell has one. A Python that does not find it is in a container.
_IS_USABLE = (
    "import sys; sys.path[:] = filter(None, sys.path); "
    "sys.version_info < (3, 8) and sys.exit('It is Python %d.%d.' % sys.version_info[:2]); "
    "import shutil; sys.argv[1] and not shutil.which('sbatch') and sys.exit('It does not find sbatch.')"
)


def first_line(python: str, setup: str) -> bytes:
    """The line that turns a shell of the sh or the csh family into a helper.

    It tries `python3`, then every Python that is on PATH after `setup`, and last the one that the jobs use.
    """
    script = f"""\
slurmfun_try() {{
    "$@" -S -c {quote(_IS_USABLE)} "$(type -P sbatch)" </dev/null && exec "$@" -S -X utf8 -c {quote(BOOT)}
}}
slurmfun_try python3 2>/dev/null
{{ :
{setup}
}} </dev/null
set +e
IFS=: read -r -a slurmfun_path <<< "$PATH"
for slurmfun_directory in "${{slurmfun_path[@]}}"; do
    for slurmfun_python in "$slurmfun_directory"/python{{3,3.[1-9][0-9],3.[89],}}; do
        test -x "$slurmfun_python" && slurmfun_try "$slurmfun_python" 2>/dev/null
    done
done
echo {quote(f"No Python on PATH will do, so slurmfun tried `{python}`:")} >&2
slurmfun_try {with_env(python)}
echo {quote(NO_PYTHON)} >&2
exit 1"""
    # Octal escapes mean the same inside every shell's single quotes.
    escaped = "".join(chr(byte) if bytes([byte]).isalnum() else f"\\0{byte:03o}" for byte in script.encode())
    return f"""exec /bin/bash -c 'eval "$(printf %b "{escaped}")"'\n""".encode()
