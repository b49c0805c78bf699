"""Where jobs run: on Slurm, or as local processes."""
