"""What a report says of the resources that jobs asked for and used."""

import re

import pandas as pd
import pytest
import work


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
