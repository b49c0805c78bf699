#!/bin/bash
slurmfun_job=${1:-${SLURM_ARRAY_JOB_ID:-$SLURM_JOB_ID}${SLURM_ARRAY_TASK_ID:+_$SLURM_ARRAY_TASK_ID}}
slurmfun_restart=${SLURM_RESTART_COUNT:-0}
slurmfun_local=$#
slurmfun_path=$PATH
set --
exec 2>&1
cd / || { printf '%s\n' 'slurmfun: the node cannot enter /; name another directory with chdir='; exit 82; }
exec /usr/bin/env python3 -c 'import sys
found = "%d.%d" % sys.version_info[:2]
if found != '"'"'3.11'"'"':
    sys.stderr.write("slurmfun: the job has Python %s, but the function was pickled by Python 3.11\n" % found)
    sys.exit(82)
package = sys.argv.pop(1)
sys.path[:] = [package] + list(filter(None, sys.path)) + [package + "/spares"]
from slurmfun._worker.main import main
main()' /tmp/fixtures/unattended/.packages/slurmfun-3.11-50a017726f486860.zip /tmp/fixtures/unattended/label-20270102-101031-a61380 0 "$slurmfun_job" "$slurmfun_restart"
