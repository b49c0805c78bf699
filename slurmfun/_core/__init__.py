"""A run's state, and what to do about it. Nothing here does I/O or reads a clock."""
