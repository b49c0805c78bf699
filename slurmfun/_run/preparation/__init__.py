"""Putting what a run's jobs need on the cluster, before any of them is queued."""
