"""The bundle: the zip file that carries slurmfun and cloudpickle to the jobs.

One bundle serves every run in a work directory, and is named by its content. So the cluster needs
neither installed, and an upgrade cannot break a job that is already queued.
"""

import functools
import hashlib
import importlib.util
import io
import marshal
import os
import re
import zlib
from collections.abc import Iterator

from slurmfun._program.other_python import THIS_VERSION

_CARRIED = {"slurmfun": "", "cloudpickle": "", "tenacity": "spares/"}
# Only what a worker imports is worth compiling.
_COMPILED = (
    "cloudpickle/",
    *(f"slurmfun/{name}" for name in ("__init__", "_errors", "_format", "_modules", "_program", "_worker")),
)
_NOT_COMPILED = re.compile(
    r"slurmfun/(_format/(codec|events|settings|status)"
    r"|_modules/(fresh_import|module_files|modules|reach|statements|uses)"
    r"|_program/(generators|pickling/function_packing|sending|surroundings/\w+|usage))\.py"
)
_UNCHECKED_PYC = importlib.util.MAGIC_NUMBER + (1).to_bytes(4, "little") + bytes(8)


@functools.cache
def name() -> str:
    digest = hashlib.sha256(marshal.dumps(_sources(), 2)).hexdigest()[:16]
    return f"slurmfun-{THIS_VERSION}-{digest}.zip"


@functools.cache
def build() -> bytes:
    import zipfile

    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for path, source in _sources().items():
            archive.writestr(path, source, zipfile.ZIP_DEFLATED, compresslevel=1)
            if path.startswith(_COMPILED) and not _NOT_COMPILED.fullmatch(path):
                code = compile(source, path, "exec", dont_inherit=True)
                archive.writestr(f"{path}c", _UNCHECKED_PYC + marshal.dumps(code))
        archive.comment = bytes(8)
    data = buffer.getvalue()[:-8]
    return data + b"%08x" % zlib.crc32(data)  # By this, a bundle that has been damaged is known and replaced.


@functools.cache
def _sources() -> dict[str, bytes]:
    if inside := getattr(__spec__.loader, "archive", None):  # Inside a job, slurmfun itself comes from the bundle.
        import zipfile

        with zipfile.ZipFile(inside) as archive:
            return {path: archive.read(path) for path in archive.namelist() if path.endswith(".py")}
    return dict(sorted(source for package, prefix in _CARRIED.items() for source in _read(package, prefix)))


def _read(package: str, prefix: str) -> Iterator[tuple[str, bytes]]:
    spec = importlib.util.find_spec(package)
    assert spec and spec.origin  # noqa: PT018
    top = os.path.dirname(spec.origin)
    for directory, _, names in os.walk(top):
        for path in (f"{directory}/{name}" for name in names if name.endswith(".py")):
            with open(path, "rb") as file:
                yield f"{prefix}{package}{path.removeprefix(top)}", file.read()
