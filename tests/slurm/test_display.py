"""The progress display, on a real terminal and in a real Jupyter kernel."""

import os
import pty
import re
import select
import signal
import subprocess
import sys
import termios
import textwrap

import pytest
from jupyter_client.manager import start_new_kernel
from support import ROOT, eventually, locally, on_login_node

pytestmark = pytest.mark.slow

FRAME = re.compile(r"\x1b\[K(?:\x1bD)+\x1b\[\d+A\x1b7\r+\n\x1b\[J([^\x1b]*)\x1b8")
COLOUR = re.compile(r"\x1b\[[\d;]*m")


def program(code, place, stage):
    head = f"import asyncio, logging, sys, slurmfun, work\ncluster = {place.code}\n"
    return f"{head}stage = work.Stage({str(stage.path)!r})\n{textwrap.dedent(code)}"


class Terminal:
    """A Python program on a pseudo-terminal."""

    def __init__(self, code, stdout):
        self._screen, end = pty.openpty()
        termios.tcsetwinsize(end, (24, 120))
        environment = os.environ | {"PYTHONPATH": str(ROOT / "tests"), "TERM": "xterm", "PYTHONUTF8": "1"}
        environment.pop("COLUMNS", None)
        streams = {"stdin": end, "stdout": stdout or end, "stderr": end}
        self.process = subprocess.Popen([sys.executable, "-c", code], env=environment, **streams)
        os.close(end)
        self._received = b""

    def text(self):
        """All that has been written, less its colours."""
        try:
            while select.select([self._screen], [], [], 0)[0] and (chunk := os.read(self._screen, 1 << 16)):
                self._received += chunk
        except OSError:
            pass  # The program has ended.
        return COLOUR.sub("", self._received.decode(errors="replace"))

    def frame_with(self, *words):
        def find():
            return next((frame for frame in FRAME.findall(self.text()) if all(w in frame for w in words)), None)

        return eventually(find)

    def what_stays(self):
        """The lines left at the end. Each frame must have been erased before anything else was written."""
        eventually(lambda: self.text() and self.process.poll() is not None)
        written = self.text()
        assert all(FRAME.match(written, frame.end()) for frame in FRAME.finditer(written) if frame[1])
        text = FRAME.sub("", written)
        assert "\x1b" not in text
        return text.splitlines()

    def close(self):
        self.process.kill()
        self.process.wait()
        os.close(self._screen)


@pytest.fixture
def terminal(place, stage):
    signal.signal(signal.SIGINT, signal.default_int_handler)  # After `pytest &`, children would ignore Ctrl-C.
    opened = []

    def start(code, stdout=None):
        opened.append(Terminal(program(code, place, stage), stdout))
        return opened[-1]

    yield start
    for each in opened:
        each.close()


@locally
def test_prints_and_log_lines_go_above_the_display(terminal, stage):
    screen = terminal("""
        logging.basicConfig(format="%(message)s")
        for x in cluster.map(stage.hold, range(2), name="[red]x\\x1b[2J", max_running=1):
            print("[bold]result", x)
            logging.warning("logged %d", x)
        assert "write" not in vars(sys.stdout) | vars(sys.stderr)
    """)
    screen.frame_with("[red]x\\x1b[2J", "1 running, 1 queued")
    stage.open()
    *printed, counts, each, speed_up = screen.what_stays()
    assert printed == ["[bold]result 0", "logged 0", "[bold]result 1", "logged 1"]
    assert re.fullmatch(r"\S+ ━+ 2 finished \d\w+", counts)
    assert re.match(r"  each job: memory \S+M ± \S+, duration \S+ ± ", each)
    assert speed_up.startswith("  speed-up ")
    assert screen.process.returncode == 0


@locally
def test_piped_output_holds_only_what_was_printed(terminal, stage):
    screen = terminal("for x in cluster.map(stage.hold, [7]): print(x)", stdout=subprocess.PIPE)
    screen.frame_with("1 running")
    stage.open()
    assert "1 finished" in screen.what_stays()[0]
    assert screen.process.communicate()[0] == b"7\n"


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


@locally
def test_progress_can_be_turned_off(terminal):
    assert terminal("print(cluster.map(abs, [-1], progress=False).result())").what_stays() == ["[1]"]


@locally
def test_without_a_terminal_there_are_no_escape_codes(place, scripts):
    code = "cluster.map(abs, [1]).wait(); cluster.map(abs, [1], name='shown', progress=True).wait()"
    done = scripts.run(code, place=place, env={"FORCE_COLOR": "1"})
    assert (done.stdout, done.stderr.count("1 finished"), done.stderr[:5]) == ("", 1, "shown")
    assert "\x1b" not in done.stderr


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


@on_login_node
def test_an_interrupt_ends_the_wait_and_the_run_goes_on_between_cells(notebook, stage):
    notebook.run("run = cluster.map(lambda x: stage.wait(stage.enter()) > 1 or work.die(), [0], retries=1)")
    for cell in ("list(run)", "await run"):
        errors = [content["ename"] for kind, content in notebook.run(cell, "1 running") if kind == "error"]
        assert errors in (["KeyboardInterrupt"], ["CancelledError"])
    stage.open()
    eventually(lambda: stage.runs(0) == 2)  # Only a driver retries.
    assert notebook.run("await run")[-1][1]["data"]["text/plain"] == "[True]"
