"""A package index on loopback, with tiny wheels that are made up here."""

import base64
import functools
import hashlib
import os
import threading
import zipfile
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

PASSWORD = os.urandom(8).hex()  # It is not written out, since this file travels with the runs.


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
        """Its module has VERSION and TAG, and it comes with a command and a script that print the version."""
        info, folder = f"{name}-{version}.dist-info", self.directory / "simple" / name
        required = "".join(f"Requires-Dist: {each}\n" for each in needs)
        files = {
            f"{name}/__init__.py": f"VERSION, TAG = {version!r}, {tag!r}\ndef main(): print(VERSION)\n",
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
        with open(folder / "index.html", "a") as page:
            page.write(
                f'<a href="{path.name}#sha256={hashlib.sha256(path.read_bytes()).hexdigest()}">{path.name}</a>\n'
            )
        return path

    def close(self):
        self.gate.set()
        self.server.shutdown()
        self.server.server_close()
