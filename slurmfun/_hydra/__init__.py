"""The Hydra launcher. Hydra finds it through `entry.py`, which the build copies into `hydra_plugins`."""
