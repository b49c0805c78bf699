"""What jobs need on the cluster besides their run: slurmfun itself, the libraries of `packages=`, and files."""
