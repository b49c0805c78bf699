"""A small project that is made up from a seed, and the edits that can be made to it."""

import random
import shutil
import subprocess
import sys
import textwrap

CALLS = 5

# What a call can depend on, each as an expression of its number `n`.
TERMS = {
    "own file": 'Path("data", f"{n}.txt").read_text()',
    "program": 'subprocess.check_output(["cat", f"data/{n}.txt"], text=True)',
    "table": "model.table()",
    "settings": "model.GAIN",
    "folder": 'sorted(os.listdir("shards"))',
    "flag": 'os.path.exists(f"flags/{n}")',
    "variable": 'os.environ.get("MODE")',
    "library": "solver.answer()",
    "module": "model.formula(n)",
    "output": 'save(Path("out", f"{n}.txt"))',
    "own output": 'save(slurmfun.current().dir / "saved.txt")',
}

MODEL = """
    import functools, json, pathlib
    GAIN = json.loads(pathlib.Path(__file__).with_name("settings.json").read_text())
    # {comment}
    @functools.cache
    def table():
        return open("table.txt").read()
    def formula(n):
        return n + {formula}
"""

DRIVER = """
    import json, os, subprocess, sys
    from pathlib import Path
    sys.path.append(os.path.abspath("site-packages"))
    import model, slurmfun, solver
    # {comment}
    def save(path):
        path.write_text("saved {constant}")
        return path
    def compute(terms, n):
        return [{constant}, *terms(n)]
    functions = [{calls}]
    def shown(run):
        return [[each.read_text() if isinstance(each, Path) else each for each in values] for values in run.result()]
    cluster = slurmfun.Cluster.local(workdir="../runs", workers={workers})
    values = shown(run := cluster.map(compute, functions, range({count}), cache=True, name="cached"))
    ran = [call.index for call in run.calls if not call.cached]
    print(json.dumps([values, shown(cluster.map(compute, functions, range({count}))), ran]))
"""


class Project:
    """Each edit gives the calls that it may cause to run again."""

    def __init__(self, folder, seed):
        self.folder, self.chance = folder / "project", random.Random(seed)
        self.terms = [self.chance.sample(sorted(TERMS), 3) for _ in range(CALLS)]
        self.variables = {}
        self._workers = self.chance.choice([None, 1, 2])
        self._texts = {"comment": 0, "formula": 0, "constant": 0}
        self._edits = 0
        for name in "shards", "flags", "out", "data":
            (self.folder / name).mkdir(parents=True)
        for name in "table.txt", "settings.json", "shards/first", *(f"data/{n}.txt" for n in range(CALLS)):
            self._write(name, 0)
        self.upgrade_library()
        self._write_code()

    def command(self):
        return [sys.executable, "-B", "driver.py"]

    def edit(self):
        """Gives the edit's name too."""
        name = self.chance.choice(
            [name for name in vars(Project) if name[0] != "_" and name not in ("edit", "command")]
        )
        self._edits += 1
        return name, getattr(self, name)()

    def _write(self, name, content):
        (self.folder / name).write_text(str(content))

    def _write_code(self):
        calls = ", ".join(f"lambda n: [{', '.join(TERMS[term] for term in terms)}]" for terms in self.terms)
        self._write("model.py", textwrap.dedent(MODEL).format(**self._texts))
        self._write(
            "driver.py", textwrap.dedent(DRIVER).format(calls=calls, workers=self._workers, count=CALLS, **self._texts)
        )

    def _change_code(self, text):
        self._texts[text] = self._edits
        self._write_code()

    def _with(self, *terms, only=range(CALLS)):
        return {n for n in only if set(terms) & set(self.terms[n])}

    def edit_comments(self):
        self._change_code("comment")
        return set()

    def touch_everything(self):
        subprocess.run("find . -type f -exec touch {} +", shell=True, cwd=self.folder, check=True)
        return set()

    def add_unrelated_file(self):
        self._write(self.chance.choice(["notes.txt", "data/notes.txt", "out/notes.txt"]), self._edits)
        return set()

    def set_unrelated_variable(self):
        self.variables["UNRELATED"] = str(self._edits)
        return set()

    def delete_older_runs(self):
        for run in sorted(
            self.folder.parent.glob("runs/cached-*"), key=lambda run: (run / "manifest.json").stat().st_mtime
        )[:-1]:
            shutil.rmtree(run)
        return set()

    def delete_all_runs(self):
        shutil.rmtree(self.folder.parent / "runs")
        return set(range(CALLS))

    def edit_script(self):
        self._change_code("constant")
        return set(range(CALLS))

    def edit_module(self):
        self._change_code("formula")
        return set(range(CALLS))

    def edit_settings(self):
        self._write("settings.json", self._edits)
        return set(range(CALLS))

    def upgrade_library(self):
        shutil.rmtree(self.folder / "site-packages", ignore_errors=True)
        (self.folder / f"site-packages/solver-{self._edits}.dist-info").mkdir(parents=True)
        self._write("site-packages/solver.py", f"def answer(): return {self._edits}")
        self._write(f"site-packages/solver-{self._edits}.dist-info/RECORD", "solver.py,,")
        return set(range(CALLS))

    def edit_own_file(self):
        self._write(f"data/{(n := self.chance.randrange(CALLS))}.txt", self._edits % 10)
        return self._with("own file", "program", only=[n])

    def edit_table(self):
        """A worker has it from the first call that asks for it, and so all of its later calls depend on it."""
        self._write("table.txt", self._edits)
        return set(range(CALLS)) if self._workers and self._with("table") else self._with("table")

    def change_folder(self):
        self._toggle(f"shards/{self.chance.randrange(2)}")
        return self._with("folder")

    def change_flag(self):
        """A program might be told of a folder that the code names, so then all of that folder counts."""
        self._toggle(f"flags/{(n := self.chance.randrange(CALLS))}")
        return self._with("flag", only=[n]) | (self._with("flag") & self._with("program"))

    def _toggle(self, name):
        path = self.folder / name
        path.unlink() if path.exists() else path.touch()

    def change_variable(self):
        self.variables = {} if "MODE" in self.variables and self.chance.random() < 0.5 else {"MODE": str(self._edits)}
        return self._with("variable")

    def delete_outputs(self):
        for path in self.folder.glob("out/*"):
            path.unlink()
        return self._with("output")

    def purge_own_outputs(self):
        for path in self.folder.parent.glob("runs/*/calls/*/*"):
            path.unlink()
        return self._with("own output")
