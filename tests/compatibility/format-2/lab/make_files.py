import slurmfun


def describe(path, divisor):
    return type(path).__name__, slurmfun.File(path.with_suffix(".out")), 6 // divisor


cluster = slurmfun.Cluster.local(workdir="/tmp/fixtures/runs", workers=1)
data = slurmfun.File("/tmp/fixtures/data.txt")
print(cluster.map(describe, [data, data], [2, 0], name="files").result(return_exceptions=True))
