"""A package index on loopback, with tiny wheels that are made up here."""

import base64
import functools
import hashlib
import io
import os
import tarfile
import threading
import zipfile
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

PASSWORD = os.urandom(8).hex()  # It is not written out, since this file travels with the runs.

BACKEND = """
import os, zipfile

def build_wheel(folder, config_settings=None, metadata_directory=None):
    info, origin = f"{NAME}-{VERSION}.dist-info", " ".join(["source", *(config_settings or {}).values()])
    with zipfile.ZipFile(f"{folder}/{NAME}-{VERSION}-{TAG}.whl", "w") as wheel:
        wheel.writestr(f"{NAME}.py", f"VERSION, ORIGIN, MPI = {VERSION!r}, {origin!r}, {os.environ.get('MPI')!r}")
        wheel.writestr(f"{info}/METADATA", open("PKG-INFO").read())
        wheel.writestr(f"{info}/WHEEL", f"Wheel-Version: 1.0\\nRoot-Is-Purelib: true\\nTag: {TAG}\\n")
        wheel.writestr(f"{info}/RECORD", "".join(f"{each},,\\n" for each in [*wheel.namelist(), f"{info}/RECORD"]))
    return os.path.basename(wheel.filename)
"""


def sha256(path):
    return hashlib.sha256(path.read_bytes()).hexdigest()


class Index:
    def __init__(self, directory):
        (directory / "simple").mkdir(parents=True)
        self.directory, self.downloads = directory, []
        self.gate = threading.Event()  # While it is closed, downloads hang.
        self.gate.set()
        index = self

        class Handler(SimpleHTTPRequestHandler):
            def send_head(self):
                if self.headers["Authorization"] != f"Basic {base64.b64encode(f'me:{PASSWORD}'.encode()).decode()}":
                    return self.send_error(401)
                if self.path.endswith(".whl") and self.command == "GET":
                    index.downloads.append(self.path.rpartition("/")[2])
                    index.gate.wait(200)
                return super().send_head()

            def log_message(self, *_):
                pass

        self.server = ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(Handler, directory=directory))
        self.url = f"http://me:{PASSWORD}@127.0.0.1:{self.server.server_port}/simple"
        threading.Thread(target=self.server.serve_forever, daemon=True).start()

    def add(self, name, version, needs=(), tag="py3-none-any"):
        """Its module has VERSION, TAG and ORIGIN, and it comes with a command and a script that print the version."""
        info, folder = f"{name}-{version}.dist-info", self.directory / "simple" / name
        values = f"VERSION, TAG, ORIGIN = {version!r}, {tag!r}, {self.directory.name!r}"
        required = "".join(f"Requires-Dist: {each}\n" for each in needs)
        files = {
            f"{name}/__init__.py": f"{values}\ndef main(): print(VERSION)\n",
            f"{name}/rare.py": "",
            f"{name}-{version}.data/scripts/{name}-script": f"#!python\nimport {name}\n{name}.main()\n",
            f"{info}/METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n{required}",
            f"{info}/WHEEL": f"Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: {tag}\n",
            f"{info}/entry_points.txt": f"[console_scripts]\n{name} = {name}:main\n",
        }
        files[f"{info}/RECORD"] = "".join(f"{path},,\n" for path in [*files, f"{info}/RECORD"])
        folder.mkdir(exist_ok=True)
        with zipfile.ZipFile(path := folder / f"{name}-{version}-{tag}.whl", "w") as wheel:
            for member, text in files.items():
                wheel.writestr(member, text)
        return self._list(path)

    def add_source(self, name, version, tag="py3-none-any"):
        """Its ORIGIN is "source", followed by the settings that it was built with."""
        files = {
            "PKG-INFO": f"Metadata-Version: 2.2\nName: {name}\nVersion: {version}\n",
            "pyproject.toml": '[build-system]\nrequires = []\nbuild-backend = "backend"\nbackend-path = ["."]\n',
            "backend.py": f"NAME, VERSION, TAG = {name!r}, {version!r}, {tag!r}\n{BACKEND}",
        }
        (folder := self.directory / "simple" / name).mkdir(exist_ok=True)
        with tarfile.open(path := folder / f"{name}-{version}.tar.gz", "w:gz") as archive:
            for member, text in files.items():
                (entry := tarfile.TarInfo(f"{name}-{version}/{member}")).size = len(text)
                entry.mtime = 1e9
                archive.addfile(entry, io.BytesIO(text.encode()))
        return self._list(path)

    def address(self, path):
        return f"{self.url}/{path.parent.name}/{path.name}"

    def _list(self, path):
        with open(path.parent / "index.html", "a") as page:
            page.write(f'<a href="{path.name}#sha256={sha256(path)}">{path.name}</a>\n')
        return path

    def close(self):
        self.gate.set()
        self.server.shutdown()
        self.server.server_close()
