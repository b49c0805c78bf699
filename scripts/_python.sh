# Finding a Python of a given version. Source this file after _cache.sh.

# python_from_conda_forge VERSION    sets $python, or leaves it empty if that would need a micromamba that is missing
python_from_conda_forge() {
    local prefix=$CACHE/python-$1
    python=
    [[ -e $prefix/.finished ]] || command -v micromamba >/dev/null || return 0
    build_once "$prefix" _install_python "$1" "$prefix"
    python=$prefix/bin/python$1
}

# python_from_path VERSION    sets $python, or leaves it empty if there is none
python_from_path() {
    # The command is run, because pyenv puts commands on PATH that fail when their version is not selected.
    python=$("python$1" -c 'import sys; print(sys.executable)' 2>/dev/null) || python=
}

_install_python() {
    echo "Installing Python $1 from conda-forge into $2" >&2
    micromamba create --quiet --yes --root-prefix "$CACHE/micromamba" --prefix "$2" \
        --override-channels --channel conda-forge "python=$1"
}
