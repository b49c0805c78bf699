"""The helper's file operations, on file systems that behave as network ones do."""

import builtins
import errno
import os
import time

import pytest

from slurmfun._format import claims, nfs
from slurmfun._format.layout import Layout
from slurmfun._site import files
from slurmfun._worker import interruptions, oom_kills, slices
from slurmfun._worker.post import Post


class ForgetfulDisk:
    """Like NFS, it remembers that a path was not found until the folder above is opened. It also counts calls."""

    def __init__(self, monkeypatch):
        self.missing, self.calls = set(), 0
        for module, name in ((builtins, "open"), (os, "open"), (os, "stat"), (os, "close")):
            monkeypatch.setattr(module, name, self._remembering(getattr(module, name)))

    def _remembering(self, real):
        def call(path, *args, **kwargs):
            self.calls += 1
            if any(f"{path}/".startswith(f"{each}/") for each in self.missing):
                raise FileNotFoundError(errno.ENOENT, "remembered", path)
            try:
                result = real(path, *args, **kwargs)
            except FileNotFoundError:
                self.missing.add(str(path))
                raise
            if real.__name__ == "open":
                self.missing = {each for each in self.missing if os.path.dirname(each) != path}
            return result

        return call


def test_a_worker_soon_sees_cancelled_calls_with_one_system_call_a_second(tmp_path, monkeypatch):
    (pool := tmp_path / "lanes/0").mkdir(parents=True)
    now = 0.0
    with monkeypatch.context() as patches:
        patches.setattr("time.monotonic", lambda: now)
        claimer = slices.Claimer(Post(Layout(str(tmp_path)), 0, {"lane": 0}, "7_0", 0))
        disk = ForgetfulDisk(patches)
        while now < 60:
            now += slices.CHECK_SKIPS_EVERY
            assert not claimer.skips(3)
        assert disk.calls <= 60
        (pool / "3.skip").write_text("[2, 4]")
        now += 6
        assert list(claimer.skips(3)) == [2, 3]


def test_a_refresh_reveals_a_file_that_was_not_found_even_in_a_new_folder(tmp_path, monkeypatch):
    journal = f"{tmp_path}/journals/0"
    with monkeypatch.context() as patches:
        disk = ForgetfulDisk(patches)
        (tmp_path / "journals").mkdir()
        (tmp_path / "journals/0").write_text("")
        for missing in (journal, f"{tmp_path}/journals"):
            disk.missing.add(missing)
            assert not os.path.exists(journal)
            nfs.refresh(journal)
            assert os.path.exists(journal)


@pytest.mark.parametrize(("function", "kind"), [("link", "hard"), ("symlink", "symbolic")])
def test_no_run_is_begun_where_a_kind_of_link_is_missing(tmp_path, monkeypatch, function, kind):
    def refuse(*_):
        raise PermissionError(errno.EPERM, "Operation not permitted")

    with monkeypatch.context() as patches:
        patches.setattr(os, function, refuse)
        with pytest.raises(OSError, match=f"no {kind} links"):
            files.prepare(f"{tmp_path}/.draft-1", f"{tmp_path}/.packages", "slurmfun.zip")
    files.make_draft(f"{tmp_path}/.draft-1")
    assert os.listdir(tmp_path / ".draft-1") == []


def test_a_claim_that_is_read_as_empty_is_read_again(tmp_path, monkeypatch):
    os.symlink("7_1.0", path := f"{tmp_path}/0.0")
    answers = iter(["", "", "7_1.0"] * 3)
    monkeypatch.setattr("os.readlink", lambda path: next(answers))
    assert [claims.holder_of(path), claims.claim(path, "7_2.0")] == ["7_1.0"] * 2
    assert claims.fence(str(tmp_path), [0], {"7_1": 0}, False) == {0: "7_1.0"}
    monkeypatch.setattr("os.readlink", lambda path: "")
    monkeypatch.setattr(claims, "_EMPTY_SECONDS", 0)
    with pytest.raises(OSError, match="still empty"):
        claims.holder_of(path)


@pytest.mark.parametrize("ahead", [-600, 600])
def test_ages_are_by_the_file_servers_clock(tmp_path, monkeypatch, ahead):
    server_time = time.time()
    monkeypatch.setattr("time.time", lambda: server_time + ahead)
    (lease := tmp_path / "lease").write_text("driver another-host 1")
    (draft := tmp_path / ".draft-1").mkdir()
    assert (files.is_leased(str(lease), "me"), files.leftovers(str(tmp_path), 100)) == (True, [])
    for path in (lease, draft):
        os.utime(path, (server_time - 200, server_time - 200))
    assert (files.is_leased(str(lease), "me"), files.leftovers(str(tmp_path), 100)) == (False, [str(draft)])


@pytest.mark.parametrize(
    ("membership", "counter"),
    [
        (
            "0::/system.slice/slurmstepd.scope/job_7/step_batch/user/task_0",
            "/system.slice/slurmstepd.scope/job_7/memory.events",
        ),
        ("5:memory:/slurm/uid_1/job_7/step_0/task_0", "/memory/slurm/uid_1/job_7/step_0/task_0/memory.oom_control"),
    ],
)
def test_where_the_kernel_counts_kills_for_memory_that_count_decides(tmp_path, monkeypatch, membership, counter):
    (tmp_path / "cgroup").write_text(f"7:cpuset:/slurm/uid_1/job_7/step_0\n{membership}\n")
    (file := tmp_path / counter[1:]).parent.mkdir(parents=True)
    file.write_text("oom_kill_disable 0\noom_kill 2\n")
    monkeypatch.setattr(oom_kills, "_OWN_CGROUPS", str(tmp_path / "cgroup"))
    monkeypatch.setattr(oom_kills, "_CGROUP_ROOT", str(tmp_path))
    monkeypatch.setattr("_signal.set_wakeup_fd", lambda *_, **__: -1)
    monkeypatch.setattr("os.register_at_fork", lambda **_: None)
    watcher = interruptions.Interruptions("7_0", ranks=1, may_guess=True)
    assert watcher.sign(RuntimeError("a worker was killed by SIGKILL"), "") is None
    file.write_text("oom_kill_disable 0\noom_kill 3\n")
    assert "lack of memory" in watcher.sign(KeyError("batch"), "")
    watcher.forget_oom_kills()
    assert watcher.sign(KeyError("batch"), "") is None


@pytest.mark.parametrize(
    ("text", "is_a_sign"),
    [
        ("Command 'bwa' returned non-zero exit status 137.", True),
        ("Command 'bwa' died with <Signals.SIGKILL: 9>.", True),
        ("DataLoader worker (pid 7) is killed by signal: Killed.", True),
        ("process 1 terminated with exit code -9", True),
        ("the solver exited with 143", True),
        ("the child has exitcode=-15", True),
        ("'utf-8' codec can't decode byte 0xff in position 137: invalid start byte", False),
        ("cannot decode: line 1 column 144 (char 143)", False),
        ("Command 'bwa' returned non-zero exit status 1 after 137 reads", False),
        ("the experiment ended at -15 degrees", False),
    ],
)
def test_without_that_count_only_words_of_a_killed_process_are_a_sign(monkeypatch, text, is_a_sign):
    monkeypatch.setattr(oom_kills, "_OWN_CGROUPS", os.devnull)
    monkeypatch.setattr("_signal.set_wakeup_fd", lambda *_, **__: -1)
    monkeypatch.setattr("os.register_at_fork", lambda **_: None)
    watcher = interruptions.Interruptions("7_0", ranks=1, may_guess=True)
    assert bool(watcher.sign(ValueError(text), "")) == is_a_sign


def test_a_write_that_is_under_way_does_not_bring_back_a_removed_run(tmp_path, monkeypatch):
    (root := tmp_path / "run").mkdir()
    real_stat = os.stat

    def stat_and_then_remove(path, *args, **kwargs):
        status = real_stat(path, *args, **kwargs)
        if path == str(root):
            files.remove(path)
        return status

    monkeypatch.setattr(os, "stat", stat_and_then_remove)
    with pytest.raises(FileNotFoundError):
        files.write(str(root), f"{root}/editions/0/function", b"data")
    assert not (tmp_path / "run").exists()


def test_a_fence_does_not_bring_back_a_removed_run(tmp_path):
    with pytest.raises(FileNotFoundError):
        claims.fence(Layout(f"{tmp_path}/run").claims(0), [0], {}, True)
    assert not (tmp_path / "run").exists()
