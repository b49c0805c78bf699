#!/usr/bin/env bash
# Starts a test cluster, runs a command with it, and takes it down. scripts/test calls this, as root.
#     scripts/_with_cluster.sh COMMAND...        from the project's root, with the virtual environment active
set -euo pipefail

minor_version() {
    "$1" -c 'import sys; print(sys.version_info[:2])'
}

# Over SSH the tests run jobs with /usr/bin/python3, whose minor version must be the driver's. If it is another, a link
# to the driver's Python is laid over it. That happens in a private mount namespace, so the machine does not change.
if [[ $1 != --in-namespace && $(minor_version /usr/bin/python3) != "$(minor_version python)" ]]; then
    exec unshare --mount --propagation private "$0" --in-namespace "$@"
fi

scratch=$(mktemp -d /tmp/slurmfun-test-XXXXXX)
export SLURMFUN_TEST_CLUSTER=$scratch/cluster
trap 'scripts/test-cluster down "$SLURMFUN_TEST_CLUSTER" && rm -f "$scratch/bin/python3" && rmdir "$scratch"/{bin,}' EXIT
mkdir "$scratch/bin"

if [[ $1 == --in-namespace ]]; then
    shift
    ln -s "$(readlink -f "$VIRTUAL_ENV/bin/python")" "$scratch/bin/python3"
    mount -t overlay -o "ro,lowerdir=$scratch/bin:/usr/bin" overlay /usr/bin
fi

scripts/test-cluster up "$SLURMFUN_TEST_CLUSTER"
echo "Testing on $(slurmd -V) with $(python --version)" >&2
"$@"
