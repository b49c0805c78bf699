"""Random use of slurmfun by several processes, on a cluster that misbehaves. A seed decides everything.

`users.py` has what the processes do, `faults.py` what goes wrong, `promises.py` what must hold all the same, and
`scenario.py` puts them in order.
"""
