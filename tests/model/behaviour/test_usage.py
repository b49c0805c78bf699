"""What a report says of jobs that ran out of memory, or have not started."""

import csv
import io
import re

from world import hog


def test_a_job_that_ran_out_of_memory_is_told_to_ask_for_more(cluster):
    report = cluster.map(hog, [150], mem="100M").wait().stats()
    advised = re.search(r'1 job ran out of memory with 100M: try mem="(\d+)M"', str(report))
    assert int(advised[1]) >= 200
    assert "use time" not in str(report)
    assert "out of memory" in [bars.get_label() for bars in report.plot().axes[0].collections]


def test_what_is_not_known_is_none(cluster):
    report = cluster.map(abs, [1], hold=True).submitted().stats()
    [row] = report.rows()
    assert row["state"] == "queued"
    assert {row[name] for name in ("started", "elapsed", "queue_wait", "cpu_time", "max_rss", "exit_code")} == {None}
    assert "still under way" in str(report)
    assert "Next time" not in str(report)
    assert next(csv.DictReader(io.StringIO(report.csv())))["max_rss"] == ""
    assert [bars.get_label() for bars in report.plot().axes[0].collections] == ["waiting"]
