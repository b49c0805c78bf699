# The Debian packages that the test cluster is made of, and how to install packages. Source this file.

CLUSTER_PACKAGES=(
    slurmctld slurmd slurm-client slurmdbd munge mariadb-server openssh-server openssh-client
    bindfs fuse3 iproute2 tcsh fish python3
)

# install_packages PACKAGE...    installs those that are missing, and starts none of their services
install_packages() (
    missing=()
    for package in "$@"; do
        status=$(dpkg-query --show --showformat='${db:Status-Status}' "$package" 2>/dev/null || true)
        [[ $status == installed ]] || missing+=("$package")
    done
    ((${#missing[@]})) || return 0

    # Debian starts a service as it installs it, unless this hook says no. A site's own hook is put back.
    hook=/usr/sbin/policy-rc.d
    if [[ -e $hook || -L $hook ]]; then
        mv "$hook" "$hook.before-slurmfun"
        trap 'mv "$hook.before-slurmfun" "$hook"' EXIT
    else
        trap 'rm -f "$hook"' EXIT
    fi
    printf '#!/bin/sh\nexit 101\n' >"$hook"
    chmod +x "$hook"

    echo "Installing ${missing[*]}" >&2
    apt-get update -qq
    DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends "${missing[@]}" >/dev/null
)
