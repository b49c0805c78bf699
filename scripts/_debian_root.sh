#!/usr/bin/env bash
# Builds the root file system of another Debian release, or runs a command in it. scripts/test calls this, as root.
#     scripts/_debian_root.sh build ROOT SUITE PACKAGE...
#     scripts/_debian_root.sh run ROOT COMMAND...          with the project, and the active virtual environment
set -euo pipefail

# Everything is mounted in a private mount namespace. So no other process sees the mounts, they go when the command
# ends, and deleting ROOT can never reach into /dev or the project.
if [[ ${1-} != --in-namespace ]]; then
    exec unshare --mount --propagation private "$0" --in-namespace "$@"
fi
action=$2 root=$3
shift 3
cd -P "$(dirname "$0")/.."

SYSTEM_PATH=/usr/sbin:/usr/bin:/sbin:/bin

# Makes a directory of this machine appear at the same path inside the root.
share() {
    mkdir -p "$root$1"
    mount --rbind "$1" "$root$1"
}

mount_system() {
    mount --bind "$root" "$root" # Some tests call unshare, which needs / to be a mount point.
    mount -t proc proc "$root/proc"
    mount --bind /sys "$root/sys" # This leaves out the machine's cgroups, which are mounted below it.
    share /dev
    for file in /etc/hosts /etc/resolv.conf; do
        touch "$root$file"
        mount --bind "$file" "$root$file"
    done
}

debian_mirror() {
    apt-get update -qq >&2
    apt-get indextargets --format '$(REPO_URI)' 'Origin: Debian' 'Label: Debian' | sed -n 1p
}

in_root() {
    PATH=$SYSTEM_PATH TMPDIR=/tmp LC_ALL=C.UTF-8 "$(command -v chroot)" "$root" "$@"
}

# Debian 13's MariaDB client library refuses slurmdbd's first query, with "maximum allowed number of columns (=0)".
use_mariadb_library_of_debian_12() {
    echo "deb $1 bookworm main" >>"$root/etc/apt/sources.list"
    in_root bash -euc '
        cd /tmp
        apt-get update -qq
        apt-get download -qq -o APT::Sandbox::User=root libmariadb3/bookworm
        dpkg-deb --extract libmariadb3_*.deb library
        cp library/usr/lib/*/libmariadb.so.3 /usr/local/lib
        ldconfig
        rm -r library libmariadb3_*.deb'
}

build() {
    local suite=$1 mirror
    shift
    source scripts/_packages.sh
    install_packages debootstrap
    mirror=$(debian_mirror)
    if [[ -z $mirror ]]; then
        echo "Cannot build Debian $suite, because this machine's apt sources name no Debian mirror." >&2
        exit 1
    fi

    echo "Building Debian $suite in $root. This takes a few minutes, and later runs reuse it." >&2
    if ! debootstrap --variant=minbase "$suite" "$root" "$mirror" >"$root.log" 2>&1; then
        tail "$root.log" >&2
        echo "debootstrap could not build Debian $suite. All that it printed is in $root.log." >&2
        exit 1
    fi
    mount_system
    echo force-unsafe-io >"$root/etc/dpkg/dpkg.cfg.d/fast" # One sync at the end replaces one for every file.
    in_root bash -euc "$(declare -f install_packages); install_packages $*"
    if [[ $suite == trixie ]]; then
        use_mariadb_library_of_debian_12 "$mirror"
    fi
    in_root apt-get clean
    sync --file-system "$root"
}

run() {
    mount_system
    share /tmp
    share "$PWD"
    share "$(python -c 'import sys; print(sys.base_prefix)')"
    exec chroot "$root" /usr/bin/env --chdir="$PWD" --unset=TMPDIR PATH="$VIRTUAL_ENV/bin:$SYSTEM_PATH" "$@"
}

case $action in
build) build "$@" ;;
run) run "$@" ;;
esac
