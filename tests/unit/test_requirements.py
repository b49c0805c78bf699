"""Reading what `packages=` names, and the settings of pip and uv, without uv itself."""

import os
import sys
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pip._internal.req.req_file import preprocess

import slurmfun
from slurmfun._provision.packages import requirement_files, requirements, settings


@pytest.fixture(autouse=True)
def no_settings(tmp_path, monkeypatch):
    for name in [name for name in os.environ if name.startswith(("PIP_", "UV_"))]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("XDG_CONFIG_DIRS", str(tmp_path))
    monkeypatch.chdir(tmp_path)


@given(
    st.lists(st.sampled_from(["six", ">=1", " ", "#", " # why", "\\\n", "\\\r\n", "\n", "\r\n", "${HOME}", "${NO}"]))
)
def test_lines_are_joined_and_numbered_as_pip_does_it(pieces):
    text = "".join(pieces)
    assert list(requirement_files._joined_lines(text)) == list(preprocess(text))


@pytest.mark.parametrize(
    ("name", "advice"),
    [
        ("environment.yml", 'packages="auto"'),
        ("Pipfile", "pipenv requirements"),
        ("Pipfile.lock", "pipenv requirements"),
        ("poetry.lock", "poetry export"),
        ("pdm.lock", "pdm export"),
        ("setup.py", '"-e ."'),
        ("pyproject.toml", "poetry export"),
    ],
)
def test_the_file_of_another_tool_is_refused_with_what_to_give_instead(name, advice):
    Path(name).write_text("[tool.poetry]\npackage-mode = false")
    for option in name, [name]:
        with pytest.raises(slurmfun.OptionError, match=f"{name}.*{advice}"):
            requirements.read(option)
    with pytest.raises(slurmfun.OptionError, match="cannot be one of several"):
        requirements.read(["auto", name])


def test_a_project_whose_lock_uv_cannot_follow_is_refused():
    Path("pyproject.toml").write_text('[project]\nname = "study"')
    Path("poetry.lock").touch()
    with pytest.raises(slurmfun.OptionError, match=r"poetry\.lock.*poetry export"):
        requirements.read("pyproject.toml")


def test_only_the_nearest_settings_count_and_those_of_a_workspace_are_its_roots():
    Path("broken/root/member").mkdir(parents=True)
    Path("uv.toml").write_text("offline = true")
    Path("broken/pyproject.toml").write_text("[")
    Path("broken/root/pyproject.toml").write_text('[tool.uv]\nworkspace.members = ["./", "member"]')
    Path("broken/root/member/pyproject.toml").write_text("[tool.uv]\npackage = false")
    found = [settings.uv_tables(Path(each).resolve(), {}) for each in ("broken", "broken/root/member")]
    assert found == [[{"offline": True}], [{"workspace": {"members": ["./", "member"]}}]]


@pytest.mark.parametrize("line", ["-r gone.txt", "--upgrade", "--index-url", "-r one two", "-f 'open"])
def test_a_wrong_option_is_refused_with_its_line(line):
    Path("needs.txt").write_text(f"six\n{line}")
    with pytest.raises(slurmfun.OptionError, match=r"needs\.txt, line 2"):
        requirements.read("needs.txt")


def test_the_nearest_setting_chooses_the_index(tmp_path, monkeypatch):
    def chosen(*lines):
        return requirements.read(list(lines)).variables_for_resolving().get("UV_DEFAULT_INDEX")

    monkeypatch.setattr(sys, "prefix", str(tmp_path))
    for folder, name in (Path.home() / ".config/pip", "user"), (tmp_path, "environment"):
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "pip.conf").write_text(f"[global]\nindex-url = https://{name}.test")
        assert chosen() == f"https://{name}.test"
    Path("uv.toml").write_text('index = [{ url = "https://project.test", default = true }]')
    assert chosen() is None
    monkeypatch.setenv("UV_DEFAULT_INDEX", "https://variable.test")
    assert (chosen(), chosen("-i https://line.test")) == ("https://variable.test", "https://line.test")


def test_an_extra_index_of_pip_does_not_let_a_public_package_outrank_one_in_uvs_own_index(monkeypatch):
    monkeypatch.setenv("PIP_EXTRA_INDEX_URL", "https://public.test")
    assert requirements.read([]).variables_for_resolving()["UV_INDEX_STRATEGY"] == "unsafe-best-match"
    Path("uv.toml").write_text('index = [{ url = "https://private.test" }]')
    assert "UV_INDEX_STRATEGY" not in requirements.read([]).variables_for_resolving()


def test_a_cluster_is_told_of_no_folder_of_this_machine():
    own = {
        "UV_FIND_LINKS": "/wheels,https://a.test",
        "UV_DEFAULT_INDEX": "/simple",
        "UV_INDEX_A_PASSWORD": "b",
        "C": "d",
    }
    assert settings.for_another_machine(own) == {"UV_FIND_LINKS": "https://a.test", "UV_INDEX_A_PASSWORD": "b"}


def test_neither_a_password_nor_the_order_of_requirements_changes_the_digest():
    lines = [["-i https://me:old@a.test", "a", "b"], ["b", "-i https://me:new@a.test", "a"], ["a", "b"]]
    assert len({requirements.read(each).digest() for each in lines[:2]}) == 1
    assert requirements.read(lines[0]).digest() != requirements.read(lines[2]).digest()
