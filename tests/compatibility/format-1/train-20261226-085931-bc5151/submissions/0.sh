#!/bin/bash
slurmfun_job=${1:-${SLURM_ARRAY_JOB_ID:-$SLURM_JOB_ID}${SLURM_ARRAY_TASK_ID:+_$SLURM_ARRAY_TASK_ID}}
slurmfun_restart=${SLURM_RESTART_COUNT:-0}
slurmfun_local=$#
set --
exec 2>&1
slurmfun_signals=/tmp/fixtures/runs/train-20261226-085931-bc5151/signals/$slurmfun_job.$slurmfun_restart
trap 'mkdir -p "$slurmfun_signals/warned"' USR1
trap 'slurmfun_ending=1; mkdir -p "$slurmfun_signals/terminated"' TERM
mkdir -p "$slurmfun_signals"
cd /tmp/fixtures/lab || { printf '%s\n' 'slurmfun: the node cannot enter /tmp/fixtures/lab; name another directory with chdir='; exit 82; }
env python3 -c 'import sys
found = "%d.%d" % sys.version_info[:2]
if found != '"'"'3.11'"'"':
    sys.stderr.write("slurmfun: the job has Python %s, but the function was pickled by Python 3.11\n" % found)
    sys.exit(82)
sys.path.insert(0, sys.argv.pop(1))
from slurmfun._worker.main import main
main()' /tmp/fixtures/runs/.packages/slurmfun-3.11-1d4a2637707a7491.zip /tmp/fixtures/runs/train-20261226-085931-bc5151 0 "$slurmfun_job" "$slurmfun_restart" &
slurmfun_pid=$!
while kill -0 $slurmfun_pid 2>/dev/null; do wait $slurmfun_pid; done
wait $slurmfun_pid
slurmfun_code=$?
if [[ $slurmfun_code$slurmfun_local${slurmfun_ending:-} = 00 && -e $slurmfun_signals/continue ]]; then
    scontrol requeue "$slurmfun_job"
fi
exit $slurmfun_code
