"""Supervisors, which keep a run's state up to date and carry out what the core decides, and the ways to use them."""
