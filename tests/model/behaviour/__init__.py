"""Tests of what slurmfun decides, through its public API. `world/__init__.py` says how to write one."""
