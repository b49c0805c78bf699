"""The progress display of local runs, on a real terminal and without one."""

import re
import subprocess

import pytest
from support import locally

pytestmark = pytest.mark.slow


@locally
def test_prints_and_log_lines_go_above_the_display(terminal, stage):
    screen = terminal("""
        logging.basicConfig(format="%(message)s")
        for x in cluster.map(stage.hold, range(3), name="[red]x\\x1b[2J", max_running=1):
            print("[bold]result", x)
            logging.warning("logged %d", x)
        assert "write" not in vars(sys.stdout) | vars(sys.stderr)
    """)
    screen.frame_with("[red]x\\x1b[2J", "1 running, 2 queued")
    stage.open()
    *printed, counts, each, speed_up = screen.what_stays()
    assert printed == [line for x in range(3) for line in (f"[bold]result {x}", f"logged {x}")]
    assert re.fullmatch(r"\S+ ━+ 3 finished \d\w+", counts)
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


@locally
def test_progress_can_be_turned_off(terminal):
    assert terminal("print(cluster.map(abs, [-1], progress=False).result())").what_stays() == ["[1]"]


@locally
def test_without_a_terminal_there_are_no_escape_codes(place, scripts):
    code = "cluster.map(abs, [1]).wait(); cluster.map(abs, [1], name='shown', progress=True).wait()"
    done = scripts.run(code, place=place, env={"FORCE_COLOR": "1"})
    assert (done.stdout, done.stderr.count("1 finished"), done.stderr[:5]) == ("", 1, "shown")
    assert "\x1b" not in done.stderr
