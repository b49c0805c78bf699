"""Usage reports, their tables and their plots."""

import csv
import io
import re
import time

import pandas as pd
import pytest
import work
from support import eventually, locally, on_login_node

import slurmfun


@pytest.mark.slow
def test_a_report_compares_the_request_with_the_use(cluster):
    run = cluster.map(work.hog, [150, 20], [1.5, 0], mem="1G", time="1h", cpus=2).wait()
    report = run.stats()
    table = pd.DataFrame(report.rows())
    assert list(table["job"]) == [job.id for job in run.jobs]
    assert table[["call", "calls_run", "state", "mem", "time_limit", "cpus", "exit_code"]].values.tolist() == [
        [call, 1, "finished", 1 << 30, 3600, 2, 0] for call in (0, 1)
    ]
    assert 150 << 20 < table["max_rss"][0] < 250 << 20
    assert (table["ended"] >= table["started"]).all()
    text = str(report)
    advised = int(re.search(r'asked for 1G, peak \d+M: use mem="(\d+)M"', text)[1]) << 20
    assert 1.2 <= advised / table["max_rss"].max() < 1.3
    assert re.search(r'asked for 1h, longest \S+: use time="\d+m"', text)
    assert re.search(r"asked for 2 CPUs, the busiest job used \S+: use cpus=1", text)
    assert re.search(r"Slowest calls: 0 \(\S+\), 1 \(", text)


@on_login_node
def test_a_job_that_ran_out_of_memory_is_told_to_ask_for_more(cluster):
    report = cluster.map(work.hog, [150], [60], mem="100M").wait().stats()
    advised = re.search(r'1 job ran out of memory with 100M: try mem="(\d+)M"', str(report))
    assert int(advised[1]) >= 200
    assert "use time" not in str(report)
    assert "out of memory" in [bars.get_label() for bars in report.plot().axes[0].collections]


@on_login_node
def test_what_is_not_known_is_none(cluster):
    report = cluster.map(abs, [1], hold=True).submitted().stats()
    [row] = report.rows()
    assert row["state"] == "queued"
    assert {row[name] for name in ("started", "elapsed", "queue_wait", "cpu_time", "max_rss", "exit_code")} == {None}
    assert "still under way" in str(report)
    assert "Next time" not in str(report)
    assert next(csv.DictReader(io.StringIO(report.csv())))["max_rss"] == ""
    assert [bars.get_label() for bars in report.plot().axes[0].collections] == ["waiting"]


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
