from concurrent.futures import Executor


class ClusterExecutor(Executor):
    def __init__(self, cluster: object) -> None: ...
