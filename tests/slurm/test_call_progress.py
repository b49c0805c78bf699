"""What a call reports while it runs."""

import pytest
from support import eventually, locally

from slurmfun import current


@locally
@pytest.mark.slow
def test_a_terminal_shows_them(terminal):
    screen = terminal("cluster.submit(lambda: stage.wait(slurmfun.current().report(note='[b]x', loss=1 / 3))).result()")
    assert "1 running" in screen.frame_with("call 0: note=[b]x, loss=0.333333")


def test_the_latest_values_are_seen_while_the_call_runs_and_after_it(cluster, stage):
    def train():
        for step in range(1000):
            current().report(step=step)
        stage.wait()
        current().report(step="last")

    call = cluster.submit(train)
    eventually(lambda: call.progress == {"step": 999})
    stage.open()
    assert (call.result(), call.progress) == (None, {"step": "last"})
