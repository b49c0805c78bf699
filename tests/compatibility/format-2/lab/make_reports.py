import slurmfun


def train(rate):
    for epoch in range(3):
        slurmfun.current().report(epoch=epoch, loss=1 / (rate + epoch + 1), phase="fitting", best=None)
    slurmfun.current().report(phase="testing")
    return 840 // rate


cluster = slurmfun.Cluster.local(workdir="/tmp/fixtures/reports", cache=True)
print(cluster.map(train, range(9), name="training").result(return_exceptions=True))
print(cluster.map(train, [1, 0, 12], name="retraining", workers=1).result(return_exceptions=True))
