#!/bin/bash
exec 9< <(env -0)
cd /tmp/fixtures/lab
exec /usr/bin/env python3 -c 'import sys
found = "%d.%d" % sys.version_info[:2]
if found != '"'"'3.11'"'"':
    sys.stderr.write("slurmfun: the job has Python %s, but the function was pickled by Python 3.11\n" % found)
    sys.exit(82)
package = sys.argv.pop(1)
sys.path[:] = [package] + list(filter(None, sys.path)) + [package + "/spares"]
from slurmfun._runs.follow_up_job import main
main()' /tmp/fixtures/unattended/.packages/slurmfun-3.11-50a017726f486860.zip /tmp/fixtures/unattended/.follow-ups/18a4ae199db1b054
