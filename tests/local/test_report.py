"""Usage reports, their tables and their plots."""

import csv
import io
import re
import time

import pytest
from support import eventually, locally

import slurmfun


@locally
def test_a_report_is_a_snapshot(cluster, stage):
    run = cluster.map(stage.hold, range(50), workers=1)
    eventually(lambda: run.state == "running")
    early = run.stats()
    text, rows = str(early), early.rows()
    stage.open()
    [row] = run.wait().stats().rows()
    assert (row["call"], row["calls_run"], row["state"]) == (None, 50, "finished")
    early.rows()[0].clear()
    assert (str(early), early.rows(), rows[0]["state"]) == (text, rows, "running")


@pytest.mark.slow
@locally
def test_names_and_messages_stay_text(cluster, tmp_path):
    name = "=1+1;@x,<i>$\\nope$"
    run = cluster.map(int, ["1", "<script>"], name=name).wait()
    report = run.stats()
    assert report.rows()[0]["run"] == name
    assert next(csv.DictReader(io.StringIO(report.csv())))["run"] == "'=1+1;'@x,<i>$\\nope$"
    assert "<script>" not in run._repr_html_()
    cells = re.findall(r"<td[^>]*>(.*?)</td>", run._repr_html_())
    assert cells[:8] == [run.id, "failed", "2", "1", "1", "2", "1", "ValueError"]
    assert "&lt;script&gt;" in cells[8]
    assert re.findall(r"<tr><td[^>]*>(.*?)</td>", report._repr_html_()) == ["memory", "CPUs", "time", "queue wait"]

    figure = report.plot(tmp_path / "jobs.svg")
    assert figure.get_suptitle() == name
    assert {"finished", "failed"} <= {bars.get_label() for bars in figure.axes[0].collections}
    assert "<svg" in (tmp_path / "jobs.svg").read_text()
    assert figure._repr_png_().startswith(b"\x89PNG")
    with pytest.raises(slurmfun.OptionError, match="supported formats"):
        report.plot("jobs.docx")


@pytest.mark.slow
@locally
def test_an_empty_run_has_a_report(cluster):
    run = cluster.map(time.sleep, []).wait()
    report = run.stats()
    assert (str(report), report.rows(), report.csv().count("\n")) == (f"Run {run.id}: 0 calls, 0 jobs", [], 1)
    report.plot("empty.png")


@locally
def test_matplotlib_and_rich_load_only_when_used(place, scripts):
    code = """
        report = cluster.map(abs, [1]).wait().stats()
        str(report), report.csv(), report._repr_html_()
        assert not {"matplotlib", "rich"} & sys.modules.keys()
        sys.modules["matplotlib"] = None
        try:
            report.plot()
        except ImportError as error:
            print(error)
    """
    assert scripts.run(code, place=place).stdout == "plotting needs matplotlib: pip install 'slurmfun[plot]'\n"
