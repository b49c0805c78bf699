"""Ways in which a call can read a file. Each works out the path itself, from the number of its folder."""

import concurrent.futures
import ctypes
import functools
import glob
import importlib.util
import linecache
import mmap
import multiprocessing
import os
import pathlib
import runpy
import shutil
import sqlite3
import subprocess
import sys
import tempfile

NOT_UTF_8 = b"caf\xe9"


def fill(folder, digit):
    """Give the folder its content, or change it as little as can be noticed: the sizes and times stay as they were."""
    folder.mkdir(exist_ok=True)
    contents = {"data": digit, os.fsdecode(NOT_UTF_8): digit, f"plugin{folder.name}.py": f"VALUE = {digit}"}
    for name, content in contents.items():
        (folder / name).write_text(str(content))
        os.utime(folder / name, (1e9, 1e9))
    shutil.rmtree(folder / "__pycache__", ignore_errors=True)
    for name in "versions/1", "versions/2", "sized", "listed/below":
        (folder / name).mkdir(parents=True, exist_ok=True)
    if digit == 1:
        (folder / "versions/1/data").write_text("1")
        (folder / "versions/2/data").write_text("2")
    (folder / "latest").unlink(missing_ok=True)
    (folder / "latest").symlink_to(f"versions/{digit}")
    (folder / "sized/file").write_text("x" * digit)
    (folder / f"listed/below/{digit}").touch()
    with sqlite3.connect(folder / "database") as connection:
        connection.execute(f"pragma user_version = {digit}")
    connection.close()


def _text(number):
    return pathlib.Path(f"{number}/data").read_text()


def read_in_c(path):
    library, buffer = ctypes.CDLL(None), ctypes.create_string_buffer(8)
    descriptor = library.open(str.encode(path), 0)
    library.read(descriptor, buffer, 8)
    library.close(descriptor)
    return buffer.value


def with_open(number):
    with open(f"{number}/data") as file:
        return file.read()


def from_a_folders_descriptor(number):
    return os.read(os.open("data", os.O_RDONLY, dir_fd=os.open(str(number), os.O_RDONLY)), 8)


def mapped_into_memory(number):
    with open(f"{number}/data", "r+b") as file:
        return mmap.mmap(file.fileno(), 0)[:]


def with_a_name_that_is_not_utf_8(number):
    with open(b"%d/%s" % (number, NOT_UTF_8)) as file:
        return file.read()


def after_changing_directory(number):
    os.chdir(str(number))
    return pathlib.Path("data").read_text()


def through_a_temporary_copy(number):
    with tempfile.TemporaryDirectory() as folder:
        shutil.copy(f"{number}/data", folder)
        return pathlib.Path(folder, *os.listdir(folder)).read_text()


def through_a_resolved_link(number):
    return pathlib.Path(f"{number}/latest/data").resolve().read_text()


def with_linecache(number):
    return linecache.getline(f"{number}/data", 1)


def by_its_size(number):
    return os.path.getsize(f"{number}/sized/file")


def by_the_size_of_an_entry(number):
    return sum(entry.stat().st_size for entry in os.scandir(f"{number}/sized"))


def by_whether_it_exists(number):
    return 1 + pathlib.Path(f"{number}/listed/below/2").exists()


def by_failing_to_open_it(number):
    try:
        open(f"{number}/listed/below/2").close()
    except FileNotFoundError:
        return 1
    return 2


def by_a_pattern(number):
    return len(glob.glob(f"{number}/listed/*/*"))


def by_a_walk(number):
    return sum(len(names) for _, _, names in os.walk(f"{number}/listed"))


def in_a_thread(number):
    with concurrent.futures.ThreadPoolExecutor() as pool:
        return pool.submit(_text, number).result()


def _in_a_child(method, number):
    with multiprocessing.get_context(method).Pool(1) as pool:
        return pool.apply(_text, [number])


def in_a_forked_child(number):
    return _in_a_child("fork", number)


def in_a_spawned_child(number):
    return _in_a_child("spawn", number)


def in_another_python(number):
    return subprocess.check_output([sys.executable, "-c", f"print(open('%d/%s' % ({number}, 'atad'[::-1])).read())"])


def as_a_script(number):
    return runpy.run_path(f"{number}/plugin{number}.py")["VALUE"]


def as_a_module_from_its_file(number):
    spec = importlib.util.spec_from_file_location("plugin", f"{number}/plugin{number}.py")
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module.VALUE


def as_a_module_on_a_changed_path(number):
    sys.path.insert(0, str(number))
    return importlib.import_module(f"plugin{number}").VALUE


def with_sqlite(number):
    return sqlite3.connect(f"{number}/database").execute("pragma user_version").fetchone()[0]


def in_a_program(number):
    return subprocess.check_output(["cat", "data"], cwd=str(number))


def in_a_shell(number):
    return subprocess.check_output(f"tr -d x<'{number}/data'|cat", shell=True)


def through_a_temporary_link(number):
    with tempfile.TemporaryDirectory() as folder:
        os.symlink(os.path.abspath(str(number)), f"{folder}/link")
        return pathlib.Path(folder, "link/data").read_text()


def in_a_shell_that_changes_directory_and_writes(number):
    subprocess.run(f"cd {number}; cat da?a > ../{number}/out", shell=True, check=True)
    return pathlib.Path(f"{number}/out").read_text()


def in_a_program_that_runs_in_the_folder(number):
    with open(f"{number}/log", "w") as log:
        subprocess.run(["sh"], input=b"cat data; touch made", cwd=str(number), stdout=log, check=True)
    return pathlib.Path(f"{number}/log").read_text()


def in_a_program_that_is_given_the_start_of_its_name(number):
    return subprocess.check_output(["sh", "-c", 'cut -c9 "$0".py', f"{number}/plugin{number}"])


def in_a_library_that_is_given_the_folder(number):
    import numpy

    assert pathlib.Path(f"{number}/sized/file").read_text()
    numpy.lib.npyio.DataSource(str(number))  # It takes the folder as a reader of datasets does.
    return read_in_c(f"{number}/" + "atad"[::-1])


def by_a_shells_pattern(number):
    return len(subprocess.check_output(f"ls {number}/listed/below/*", shell=True).split())


def in_a_program_that_is_given_the_folder(number):
    return len(subprocess.check_output(["find", f"{number}/listed", "-type", "f"]).split())


def in_compiled_code_from_a_path(number):
    ctypes.CDLL(None)
    return read_in_c(str(pathlib.Path(str(number), "data")))


def in_compiled_code_from_a_joined_text(number):
    ctypes.CDLL(None)
    return read_in_c(os.path.join(str(number), "data"))


def with_numpy(number):
    import numpy

    return numpy.fromfile(f"{number}/data", "S1")[0]


def with_pandas(number):
    import pandas

    return pandas.read_csv(f"{number}/data", header=None)[0][0]


WAYS = {name: each for name, each in dict(globals()).items() if getattr(each, "__module__", "") == __name__}
WAYS = {name: each for name, each in WAYS.items() if name not in ("fill", "read_in_c") and not name.startswith("_")}


def read(way, number):
    return int(WAYS[way](number))


# Ways in which a worker keeps what an earlier call has read.

_kept = {}
_table = None


@functools.cache
def under_functools_cache():
    return _text(100)


def in_a_dict():
    if "text" not in _kept:
        _kept["text"] = _text(100)
    return _kept["text"]


def in_a_global():
    global _table
    _table = _table or [_text(100)]
    return _table[0]


@functools.cache
def _store():
    return {}


def in_what_a_cache_has_given():
    if not _store():
        _store()["text"] = _text(100)
    return _store()["text"]


_slots = [None] * 200


def in_a_large_container():
    _slots[150] = _slots[150] or _text(100)
    return _slots[150]


def in_a_librarys_cache():
    return linecache.getline(f"{100}/data", 1)


KEEPERS = [
    under_functools_cache,
    in_a_dict,
    in_a_global,
    in_what_a_cache_has_given,
    in_a_large_container,
    in_a_librarys_cache,
]


def read_own_and_kept(kept, number):
    return int(_text(number)), int(kept())
