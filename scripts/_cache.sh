# A cache of directories that are slow to build. All checkouts share it. Source this file.
# It is safe to delete the cache while no tests are running.

CACHE=${XDG_CACHE_HOME:-$HOME/.cache}/slurmfun-tests

# build_once DIRECTORY COMMAND...    runs the command, unless it has already built the directory
# Do not call this in a condition or before `||`. Bash would ignore `set -e`, and a failed build would count as finished.
build_once() (
    directory=$1
    shift
    mkdir -p "$CACHE"
    exec 9>"$directory.lock"
    if command -v flock >/dev/null && ! flock --nonblock 9; then # macOS has no flock.
        echo "Waiting for another run to finish building $directory" >&2
        flock 9
    fi
    [[ ! -e $directory/.finished ]] || return 0

    # This removes what an interrupted build has left. Builds mount things only in a mount namespace of their own,
    # so nothing is mounted below the directory here.
    rm -rf "$directory"
    "$@"
    touch "$directory/.finished"
)
