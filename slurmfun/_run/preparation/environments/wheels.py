"""Turning installed packages back into wheels.

uv can fetch for another platform, with all of the user's settings and credentials, but only by installing into a
folder. A wheel has the same bytes each time that it is made here, so a cluster is sent it only once.
"""

import csv
import io
import os
import re
import zipfile
from importlib.metadata import PathDistribution
from pathlib import Path

from slurmfun._errors import SetupError
from slurmfun._site.shared.environments import descriptions_in

_ADDED_BY_INSTALLER = re.compile(r"[^/]+\.dist-info/(INSTALLER|REQUESTED|RECORD|direct_url\.json|uv_\w+\.json)")
_INTERPRETER = re.compile(rb"\A#!(.*python.*|/bin/sh\n'''exec' .*\n' ''')")


def repack(prefix: Path, folder: Path) -> None:
    folder.mkdir()
    for info in map(Path, descriptions_in(str(prefix))):
        _repack_one(info, prefix, folder)


def _repack_one(info: Path, prefix: Path, folder: Path) -> None:
    distribution, record = PathDistribution(info), io.StringIO()
    tags = [tag.split("-") for tag in re.findall(r"^Tag: *(\S+)", distribution.read_text("WHEEL") or "", re.MULTILINE)]
    name, _, version = info.stem.rpartition("-")
    tag = "-".join(".".join(sorted(set(part))) for part in zip(*tags, strict=True))
    if (info / "uv_build.json").exists() and not tag.endswith("-any"):
        raise SetupError(
            f"{name} {version} must be compiled where it is to run, and the cluster cannot fetch or build it. Build "
            "its wheel there, copy that here, and give its path as the requirement."
        )
    generated = {f"bin/{each.name}" for each in distribution.entry_points if each.group.endswith("_scripts")}
    with zipfile.ZipFile(folder / f"{name.replace('-', '_')}-{version}-{tag}.whl", "w") as wheel:
        for listed in sorted(distribution.files or ()):
            path, member = Path(os.path.normpath(info.parent / listed)), str(listed)
            outside = str(path.relative_to(prefix)) if member.startswith("../") else ""
            if outside in generated or _ADDED_BY_INSTALLER.fullmatch(member) or not path.exists():
                continue
            data = path.read_bytes()
            if outside.startswith("bin/"):
                member, data = f"{info.stem}.data/scripts/{outside[4:]}", _INTERPRETER.sub(b"#!python", data)
            elif outside:
                member = f"{info.stem}.data/data/{outside}"
            _add(wheel, member, data, is_executable=os.access(path, os.X_OK))
            digest = f"{listed.hash.mode}={listed.hash.value}" if listed.hash and not outside else ""
            csv.writer(record).writerow([member, digest, ""])  # The cache tells two builds of one version by these.
        csv.writer(record).writerow([f"{info.name}/RECORD", "", ""])
        _add(wheel, f"{info.name}/RECORD", record.getvalue().encode(), is_executable=False)


def _add(wheel: zipfile.ZipFile, member: str, data: bytes, *, is_executable: bool) -> None:
    entry = zipfile.ZipInfo(member)
    entry.external_attr = (0o100755 if is_executable else 0o100644) << 16
    wheel.writestr(entry, data, zipfile.ZIP_DEFLATED, compresslevel=1)
