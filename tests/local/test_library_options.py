"""What the script has set in libraries reaches the job. tests/frameworks has JAX and PyTorch."""

import os
import textwrap

import pytest
from support import SAME_BY_EVERY_ROUTE, locally, over_ssh

CASES = {
    "numpy": """
        import numpy
        def set_up():
            numpy.seterr(all="raise")
            numpy.set_printoptions(formatter={"float": lambda x: f"<{x}>"}, threshold=3)
        def call():
            return numpy.geterr()["under"], str(numpy.zeros(9))
    """,
    "pandas and scikit-learn": """
        import pandas, sklearn, sklearn.preprocessing
        @pandas.api.extensions.register_series_accessor("twice")
        class Twice:
            def __init__(self, series): self.values = (series * FACTOR).tolist()
        FACTOR = 2
        def set_up():
            pandas.options.display.precision = 2
            sklearn.set_config(transform_output="pandas")
        def call():
            scaled = sklearn.preprocessing.StandardScaler().fit_transform([[0], [1], [3]])
            return str(scaled), pandas.Series([1]).twice.values
    """,
    "matplotlib": """
        import matplotlib.style
        from matplotlib import rcParams
        def set_up():
            matplotlib.style.use("ggplot")
        def call():
            return rcParams is matplotlib.rcParams, str(rcParams["axes.prop_cycle"]), rcParams["axes.grid"]
    """,
    "warnings and the locale": """
        import locale, warnings
        class Odd(UserWarning): pass
        def set_up():
            warnings.simplefilter("ignore")
            warnings.filterwarnings("error", "bad", Odd)
            locale.setlocale(locale.LC_NUMERIC, "C.UTF-8")
        def call():
            warnings.warn("good", Odd)
            try:
                warnings.warn("Bad", Odd)
            except Odd:
                return locale.setlocale(locale.LC_NUMERIC)
    """,
    "OmegaConf": """
        from omegaconf import OmegaConf
        CONFIG, FACTOR = OmegaConf.create({"width": "${times:4}"}), 3
        def set_up():
            OmegaConf.register_new_resolver("times", lambda x: FACTOR * x)
        def call():
            return CONFIG.width
    """,
    "SciPy and the standard library": """
        import calendar, csv, scipy.special
        def set_up():
            scipy.special.seterr(singular="raise"), csv.field_size_limit(9), calendar.setfirstweekday(6)
        def call():
            return scipy.special.geterr(), csv.field_size_limit(), calendar.monthcalendar(2000, 1)
    """,
    "a query of pandas": """
        import pandas
        LIMIT, set_up = 1, tuple
        def call():
            return len(pandas.DataFrame({"a": [1, 2, 3]}).query("a > @LIMIT"))
    """,
    "an assignment": """
        import textwrap
        from rich.console import Console
        console = Console(width=30)
        def set_up():
            textwrap.TextWrapper.unicode_whitespace_trans = {ord("-"): "+"}
        def call():
            return textwrap.fill("a-b"), console.width
    """,
}


@locally
@pytest.mark.parametrize("case", CASES)
def test_a_call_has_the_scripts_settings(place, scripts, case):
    assert scripts.run(textwrap.dedent(CASES[case]) + "set_up()" + SAME_BY_EVERY_ROUTE, place=place).stdout == "same\n"


def test_a_job_imports_no_library_to_set_its_options_but_sets_them_if_the_call_does(place, scripts):
    code = """
        import decimal, numpy, pandas, warnings
        numpy.set_printoptions(precision=2), pandas.set_option("display.precision", 2)
        warnings.simplefilter("error", pandas.errors.PerformanceWarning)
        def call():
            loaded = sorted({"numpy", "pandas"} & sys.modules.keys())
            return loaded, str(__import__("num" + str("py")).ones(1) / 3)
        print(decimal and cluster.options(python=sys.executable).submit(call).result())
    """
    assert scripts.run(code, place=place).stdout == "([], '[0.33]')\n"


@locally
def test_options_are_as_they_were_at_each_import_and_each_submission(place, scripts, tmp_path):
    for name in ("early", "late"):
        (tmp_path / f"{name}.py").write_text("import numpy\nTEXT = str(numpy.ones(1) / 3)")
    (tmp_path / "setting.py").write_text("import numpy\nnumpy.seterr(over='raise')\nlook = numpy.geterr")
    code = """
        import numpy, early, setting
        numpy.set_printoptions(precision=2), numpy.seterr(over="warn")
        import late
        def call(): return early.TEXT, late.TEXT, str(numpy.ones(1) / 3), setting.look()["over"]
        with cluster.executor(workers=1) as executor:
            for precision in (3, 8):
                numpy.set_printoptions(precision)
                assert executor.submit(call).result() == call()
        numpy.set_printoptions(4)
        stored, expected = cluster.submit(call), call()
        numpy.set_printoptions(5), numpy.seterr(over="ignore")
        print(stored.run_here() == expected, *call()[2:])
    """
    assert scripts.run(code, place=place).stdout == "True [0.33333] ignore\n"


@locally
def test_an_import_inside_a_call_leaves_the_calls_own_options(place, scripts, tmp_path):
    (tmp_path / "lab.py").write_text("import numpy\nlook = numpy.geterr")
    code = """
        import numpy, lab
        numpy.seterr(over="raise")
        def call():
            with numpy.errstate(over="ignore"):
                from lab import look
                return look()["over"]
        print(lab and cluster.submit(call).result())
    """
    assert scripts.run(code, place=place).stdout == "ignore\n"


@locally
def test_a_notebooks_registrations_are_repeated_in_their_latest_order(place, scripts):
    cells = [f"import csv, slurmfun; cluster = {place.code}"]
    cells += [f"csv.register_dialect('mine', {each})" for each in ("delimiter=';'", "delimiter='|'", "delimiter=';'")]
    cells += ["csv.register_dialect('mine', slip=1)"]
    cells += ["print('got', cluster.submit(lambda: csv.get_dialect('mine').delimiter).result())"]
    code = f"""
        from IPython.core.interactiveshell import InteractiveShell
        shell = InteractiveShell.instance()
        for cell in {cells!r}:
            shell.run_cell(cell, store_history=True)
    """
    assert scripts.run(code, place=place).stdout.endswith("got ;\n")


@locally
def test_only_the_registrations_that_have_been_made_are_repeated(place, scripts):
    code = """
        import csv, mimetypes
        from urllib.request import Request
        def call():
            dialects = {"early", "stale", "inner"} & {*csv.list_dialects()}
            return mimetypes.guess_type("a.csv")[0], sorted(dialects), request.headers
        request, separator = Request("file:///"), ";"
        Request.add_header(request, "Left", "out")
        request.headers.clear()
        csv.register_dialect("early")
        csv.register_dialect("stale", delimiter=separator)
        separator = None
        def main():
            csv.register_dialect("inner")
            print(cluster.submit(call).result())
            mimetypes.add_type("too/late", ".csv")
        main()
        mimetypes.add_type("too/late", ".csv")
    """
    assert scripts.run(code, place=place).stdout == "('text/csv', ['early', 'inner'], {})\n"


@locally
def test_a_variables_value_stays_off_the_disk_unless_the_function_reaches_it(place, scripts, tmp_path):
    (tmp_path / "lab.py").write_text("import functools, os\ntoken = functools.cache(lambda: os.environ['TOKEN'])")
    code = """
        import enum, lab, netrc
        class Keys(enum.Enum):
            api = "Bearer " + os.environ["TOKEN"]
        netrc.key = lab.token()
        print(cluster.submit(lambda: netrc.key == lab.token() == os.environ["TOKEN"]).result())
    """
    assert scripts.run(code, place=place, env={"TOKEN": "not-for-the-disk"}).stdout == "True\n"
    files = [path for path in place.workdir.glob("*-*/**/*") if path.is_file()]
    assert files
    assert not [path for path in files if b"not-for-the-disk" in path.read_bytes()]


@over_ssh
def test_a_variable_that_the_script_has_and_the_job_lacks_is_named(place, scripts):
    code = """
        from omegaconf import OmegaConf
        os.environ["SPLIT"] = "full"
        cluster, config = cluster.options(python=sys.executable), OmegaConf.create({"size": "${oc.env:SIZE,toy}"})
        for cluster in (cluster, cluster.options(env={"SPLIT": "full", "SIZE": "large"})):
            for call in (cluster.submit(lambda: os.getenv("SPLIT")), cluster.submit(getattr, config, "size")):
                error = call.exception()
                print(str(error).split("the variable ")[1].split(",")[0] if error else call.result())
    """
    assert scripts.run(code, place=place, env={"SIZE": "large"}).stdout.split() == ["SPLIT", "SIZE", "full", "large"]


@pytest.mark.parametrize("route", ["map", "executor"])
def test_each_call_of_a_worker_starts_in_the_runs_directory_and_with_its_variables(cluster, tmp_path, route):
    def start():
        os.environ["FROM_INITIALIZER"] = "1"

    def call(number):
        seen = os.getcwd(), os.getenv("LEFT"), os.environ.pop("FROM_INITIALIZER", None)
        os.chdir("/")
        os.environ["LEFT"] = "behind"
        return seen if number else 1 / 0

    cluster = cluster.options(workers=1, initializer=start, chdir=tmp_path)
    if route == "map":
        calls = cluster.map(call, range(3)).calls
    else:
        with cluster.executor() as executor:
            calls = [executor.submit(call, number) for number in range(3)]
    assert [each.result() for each in calls[1:]] == [(str(tmp_path), None, "1")] * 2


@locally
def test_what_a_module_sets_on_import_stays_for_later_calls(place, scripts, tmp_path):
    (tmp_path / "lazy.py").write_text("import os\nos.environ['MODE'] = 'fast'")
    code = """
        def call(_):
            import lazy
            return os.getenv("MODE")
        print(cluster.map(call, range(2), workers=1).result())
    """
    assert scripts.run(code, place=place).stdout == "['fast', 'fast']\n"
