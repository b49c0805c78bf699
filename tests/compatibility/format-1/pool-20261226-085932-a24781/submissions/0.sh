#!/bin/bash
slurmfun_job=${1:-${SLURM_ARRAY_JOB_ID:-$SLURM_JOB_ID}${SLURM_ARRAY_TASK_ID:+_$SLURM_ARRAY_TASK_ID}}
slurmfun_restart=${SLURM_RESTART_COUNT:-0}
slurmfun_local=$#
set --
exec 2>&1
cd /tmp/fixtures/lab || { printf '%s\n' 'slurmfun: the node cannot enter /tmp/fixtures/lab; name another directory with chdir='; exit 82; }
exec env python3 -c 'import sys
found = "%d.%d" % sys.version_info[:2]
if found != '"'"'3.11'"'"':
    sys.stderr.write("slurmfun: the job has Python %s, but the function was pickled by Python 3.11\n" % found)
    sys.exit(82)
sys.path.insert(0, sys.argv.pop(1))
from slurmfun._worker.main import main
main()' /tmp/fixtures/runs/.packages/slurmfun-3.11-1d4a2637707a7491.zip /tmp/fixtures/runs/pool-20261226-085932-a24781 0 "$slurmfun_job" "$slurmfun_restart"
