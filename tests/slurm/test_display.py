"""The progress display, on a real terminal and in a real Jupyter kernel."""

import os
import re
import signal

import pytest
from jupyter_client.manager import start_new_kernel
from support import ROOT, eventually, locally, on_login_node
from terminal_support import program

pytestmark = pytest.mark.slow


@on_login_node
def test_several_waits_share_the_screen_and_ctrl_c_leaves_it_clean(terminal, tmp_path):
    (tmp_path / "job.sh").write_text("#!/bin/sh\n")
    screen = terminal("""
        async def main():
            await asyncio.gather(
                cluster.map(abs, range(2), hold=True, name="held"),
                cluster.map(abs, range(3), begin="now+3600", name="later"),
                cluster.wait_for_jobs_async([job]),
            )
        job = cluster.sbatch("job.sh", hold=True)
        try:
            asyncio.run(main())
        finally:
            job.cancel()
    """)
    frame = screen.frame_with("2 waiting: JobHeldUser", "3 waiting: BeginTime; next expected ", "1 waiting: JobHeld")
    assert sorted(re.findall(r"(\w+) ━+ (\d) queued", frame)) == [("held", "2"), ("jobs", "1"), ("later", "3")]
    screen.process.send_signal(signal.SIGINT)
    assert sum("its jobs are cancelled" in line for line in screen.what_stays()) == 2
    assert "\x1b[?25l" not in screen.text()


class Notebook:
    def __init__(self):
        self.manager, self.client = start_new_kernel(env=os.environ | {"PYTHONPATH": str(ROOT / "tests")})

    def run(self, code, interrupt_at=None):
        """A cell's outputs, as (kind, content)."""
        outputs = []

        def receive(message):
            nonlocal interrupt_at
            if message["msg_type"] not in ("status", "execute_input"):
                outputs.append((message["msg_type"], message["content"]))
            if interrupt_at and interrupt_at in message["content"].get("data", {}).get("text/plain", ""):
                interrupt_at = None
                self.manager.interrupt_kernel()

        self.client.execute_interactive(code, output_hook=receive, timeout=200, stop_on_error=False)
        return outputs


@pytest.fixture
def notebook(place, stage):
    notebook = Notebook()
    assert notebook.run(program("", place, stage)) == []
    yield notebook
    notebook.client.stop_channels()
    notebook.manager.shutdown_kernel()


@on_login_node
def test_a_notebook_shows_one_output_for_each_wait(notebook):
    for cell in ("list(run := cluster.map(work.square, range(3)))", "await cluster.map(work.square, range(3))"):
        first, *updates, result = notebook.run(cell)
        assert (first[0], {kind for kind, _ in updates}) == ("display_data", {"update_display_data"})
        assert re.search(r"3 finished.*each job: .*speed-up", updates[-1][1]["data"]["text/html"], re.DOTALL)
        assert result[1]["data"]["text/plain"] == "[0, 1, 4]"
    for cell in ("run", "run.stats()"):
        assert "<table>" in notebook.run(cell)[-1][1]["data"]["text/html"]
    assert ["image/png" in content["data"] for _, content in notebook.run("run.stats().plot()")] == [True]


@locally
def test_an_interrupt_ends_the_wait_and_the_run_goes_on_between_cells(notebook, stage):
    notebook.run("run = cluster.map(lambda x: stage.wait(stage.enter()) > 1 or work.die(), [0], retries=1)")
    for cell in ("list(run)", "await run"):
        errors = [content["ename"] for kind, content in notebook.run(cell, "1 running") if kind == "error"]
        assert errors in (["KeyboardInterrupt"], ["CancelledError"])
    stage.open()
    eventually(lambda: stage.runs(0) == 2)  # Only a driver retries.
    assert notebook.run("await run")[-1][1]["data"]["text/plain"] == "[True]"


@locally
def test_a_cell_that_is_run_again_says_how_to_get_the_live_run(notebook, place, stage):
    cell = "run = cluster.map(stage.hold, [1], name='cell')"
    assert notebook.run(f"{cell}.submitted()") == []
    [(kind, said)] = notebook.run(cell)
    attach = re.search(r"Get it with (.*attach\(.*?\))", said["text"])[1]
    assert (kind, notebook.run(f"{attach}.done()")[-1][1]["data"]["text/plain"]) == ("stream", "False")

    # A run of another process, as after a restart of the kernel, is found only once the cell has ended.
    other = place.cluster.map(stage.hold, [1], name="other").submitted()
    cell_id = notebook.client.execute("run = cluster.map(stage.hold, [1], name='other')")
    while (message := notebook.client.get_iopub_msg(timeout=90))["msg_type"] != "stream":
        pass
    assert (message["parent_header"]["msg_id"], other.id in message["content"]["text"]) == (cell_id, True)


@locally
def test_a_notebook_shows_reports_as_text_and_a_traceback_once(notebook):
    cell = "cluster.submit(lambda: stage.wait(slurmfun.current().report(note='<b>'))).result()"
    frames = [content["data"]["text/html"] for _, content in notebook.run(cell, "note=<b>") if "data" in content]
    assert "call 0: note=&lt;b&gt;" in frames[-1]
    outputs = notebook.run("def fit(x):\n    print('starting')\n    return 1 / x\ncluster.submit(fit, 0).result()")
    shown = "".join(content.get("text", "") + "".join(content.get("traceback", ())) for _, content in outputs)
    assert len(re.findall(r'File ".*", line 3, in fit', shown)) == 1
