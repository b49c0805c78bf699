"""The manual is whole."""

import inspect
import shutil
import subprocess
import sys

import pytest
from support import ROOT

import slurmfun


@pytest.mark.slow
def test_it_builds_and_every_link_leads_somewhere(tmp_path):
    """It builds from a copy, because MkDocs would go through every file of the virtual environments."""
    shutil.copytree(ROOT, tmp_path / "source", ignore=shutil.ignore_patterns(".*", "__pycache__", "tests"))
    command = [sys.executable, "-m", "mkdocs", "build", "--strict", "-f", "source/docs/mkdocs.yml"]
    done = subprocess.run([*command, "-d", tmp_path / "site"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "count_primes" in (tmp_path / "site/docs/guide/first-map/index.html").read_text()


def test_the_readme_has_every_page():
    pages = [str(page.relative_to(ROOT)) for page in (ROOT / "docs").rglob("*.md")]
    assert [page for page in pages if f"({page})" not in (ROOT / "README.md").read_text()] == []


def test_every_public_name_has_a_docstring():
    public = {name: getattr(slurmfun, name) for name in slurmfun.__all__}
    for owner, cls in list(public.items()):
        for name, member in vars(cls).items() if inspect.isclass(cls) else ():
            if not name.startswith("_") and (inspect.isroutine(member) or isinstance(member, property)):
                public[f"{owner}.{name}"] = getattr(cls, name)
    assert [name for name, each in public.items() if not each.__doc__] == []
