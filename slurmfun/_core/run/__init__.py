"""A run's state, and what to do about it. Nothing here does I/O or reads a clock.

Events from the ledger go in through `RunState.apply`, and what a process sees for itself goes in through
`RunState.observe`. `decide` turns the state into actions, and `RunState.snapshot` into something that other threads
can read.
"""
