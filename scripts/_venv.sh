# Creates a virtual environment if need be, installs slurmfun into it and activates it. From the project's root:
#     source scripts/_venv.sh EXTRAS [DIRECTORY [PYTHON [lowest]]]
# EXTRAS is comma-separated, or "" for none. DIRECTORY is .venv by default. An empty PYTHON means the one on PATH.
# With `lowest`, the dependencies get the lowest versions that pyproject.toml allows.

_create_venv() {
    local venv=$1 python=$2
    if [[ -z $python ]]; then
        for python in python3.11 python3 ""; do
            if [[ -z $python ]]; then
                echo "slurmfun needs Python 3.11 or later: put it on PATH as python3." >&2
                return 1
            fi
            "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null && break
        done
    fi
    "$python" -m venv "$venv"
}

# `scripts/test --slurm 20.11` uses the environment inside Debian 11, whose glibc is 2.31. A module with this name tells
# pip to pass over wheels that need a newer one (PEP 600).
_allow_only_portable_wheels() {
    local packages
    packages=$("$1/bin/python" -c 'import sysconfig; print(sysconfig.get_path("purelib"))') || return
    echo 'def manylinux_compatible(major, minor, arch): return (major, minor) <= (2, 31)' >"$packages/_manylinux.py"
}

_set_up_venv() {
    local extras=$1 venv=${2:-.venv} python=${3-} versions=${4-}
    [[ -x $venv/bin/pip ]] || _create_venv "$venv" "$python" || return

    # A copy of these files records what was installed, so that later runs need no network. The entry for Hydra is
    # among them because even an editable install copies it.
    local sources=(pyproject.toml slurmfun/_hydra/entry.py) installed="$venv/installed-${extras:-base}.txt"
    if ! cat "${sources[@]}" | cmp -s - "$installed"; then
        echo "Installing slurmfun${extras:+[$extras]} into $venv" >&2
        local install=("$venv/bin/python" -m pip install --quiet --disable-pip-version-check)
        if [[ $venv == .venvs/* ]]; then
            install+=(--no-compile) # These serve a few tests, which import only a small part of what is installed.
        fi
        if [[ -n $python ]]; then
            _allow_only_portable_wheels "$venv" || return
        fi
        if [[ $versions == lowest ]]; then
            "$venv/bin/python" scripts/_lowest.py >"$venv/lowest.txt" || return
            # An old release may have no wheel for a new Python. Failing at once is better than trying to compile it.
            install+=(--constraint "$venv/lowest.txt" --only-binary :all:)
            # The release of this that Hydra 1.3 needs has no wheel at all, but it is plain Python.
            install+=(--no-binary antlr4-python3-runtime)
        fi
        "${install[@]}" -e ".${extras:+[$extras]}" || return
        cat "${sources[@]}" >"$installed"
    fi

    export VIRTUAL_ENV="$PWD/$venv" PATH="$PWD/$venv/bin:$PATH"
}

_set_up_venv "$@"
