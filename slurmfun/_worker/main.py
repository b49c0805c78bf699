"""The worker's entry. A job that has one call runs it in this process, and any other becomes the parent of slots."""

from __future__ import annotations

import gc
import os
import sys

from slurmfun._format import claims
from slurmfun._format.layout import STEP_VARIABLE, Layout
from slurmfun._worker import alone
from slurmfun._worker.post import Post, read_assignment
from slurmfun._worker.recorder import give_up, say


def main() -> None:
    gc.freeze()  # The worker's own modules last to the end, so no collection needs to go through them.
    root, submission, job, restart = sys.argv[1:]
    del sys.argv[1:]  # These are not for a call that parses the command line.
    layout, array = Layout(root), job.partition("_")[0]
    try:
        # A submission has one array. Another can exist only if sbatch's reply was lost.
        name = f"{array};{os.environ.get('SLURM_CLUSTER_NAME', '')}"
        if claims.claim(layout.submission_claim(int(submission)), name).partition(";")[0] != array:
            return say("slurmfun: this job's work went to another job\n")
        if claims.claim(layout.start_claim(int(submission), claims.start_name(job, int(restart))), job) != job:
            return say("slurmfun: this job was recalled, and another has its work\n")
        post = _placed(Post(layout, int(submission), read_assignment(layout, int(submission)), job, int(restart)))
        if post.is_shared or post.assignment["is_watched"]:
            from slurmfun._worker.node.parent import Parent

            work = Parent(post).run
        else:
            work = alone.Alone(post).run
    except OSError as error:
        return give_up(error)
    sys.exit(work())


def _placed(post: Post) -> Post:
    """The post with its rank, if srun has started this process."""
    if not (post.assignment["ranked"] or os.environ.pop(STEP_VARIABLE, "")):
        return post
    rank, size = os.environ["SLURM_PROCID"], os.environ["SLURM_STEP_NUM_TASKS"]
    if post.assignment["ranked"]:  # torch.distributed expects these. The batch script has set MASTER_ADDR and its port.
        os.environ.update(RANK=rank, LOCAL_RANK=os.environ["SLURM_LOCALID"], WORLD_SIZE=size)
    return post._replace(rank=int(rank), size=int(size))
