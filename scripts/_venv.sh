# Creates .venv if need be, installs slurmfun into it and activates it. From the project's root:
#     source scripts/_venv.sh EXTRAS        (comma-separated; "" for none)

_set_up_venv() {
    local extras=$1 python
    if [[ ! -x .venv/bin/pip ]]; then
        for python in python3.11 python3 ""; do
            if [[ -z $python ]]; then
                echo "slurmfun needs Python 3.11 or later: put it on PATH as python3." >&2
                return 1
            fi
            "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null && break
        done
        "$python" -m venv .venv || return
    fi

    # A copy of pyproject.toml records what was installed, so that later runs need no network.
    local installed=".venv/installed-${extras:-base}.toml"
    if ! cmp -s pyproject.toml "$installed"; then
        echo "Installing slurmfun${extras:+[$extras]} into .venv" >&2
        .venv/bin/python -m pip install --quiet --disable-pip-version-check -e ".${extras:+[$extras]}" || return
        cp pyproject.toml "$installed"
    fi

    export VIRTUAL_ENV="$PWD/.venv" PATH="$PWD/.venv/bin:$PATH"
}

_set_up_venv "${1-}"
