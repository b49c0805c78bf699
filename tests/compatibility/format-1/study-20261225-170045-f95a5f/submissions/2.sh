#!/bin/bash
slurmfun_job=${1:-${SLURM_ARRAY_JOB_ID:-$SLURM_JOB_ID}${SLURM_ARRAY_TASK_ID:+_$SLURM_ARRAY_TASK_ID}}
slurmfun_restart=${SLURM_RESTART_COUNT:-0}
slurmfun_local=$#
set --
exec 2>&1
cd /tmp/lab || { printf '%s\n' 'slurmfun: the node cannot enter /tmp/lab; name another directory with chdir='; exit 82; }
exec env /usr/bin/python3 -c 'import sys
found = "%d.%d" % sys.version_info[:2]
if found != '"'"'3.11'"'"':
    sys.stderr.write("slurmfun: the job has Python %s, but the function was pickled by Python 3.11\n" % found)
    sys.exit(82)
sys.path.insert(0, sys.argv.pop(1))
from slurmfun._worker.main import main
main()' /tmp/lab/runs/.packages/slurmfun-3.11-66f245a16aaeaa39.zip /tmp/lab/runs/study-20261225-170045-f95a5f 2 "$slurmfun_job" "$slurmfun_restart"
