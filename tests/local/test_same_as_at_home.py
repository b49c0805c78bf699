"""Made-up scripts give the same values through slurmfun as they do when they call their function directly.

Where that cannot be, they are refused with the name of the cause.

SLURMFUN_TEST_SCRIPTS says how many are tried. A failure prints the script, which its seed makes again.
"""

import os

import pytest
from script_generator import Script
from support import locally

# The probe changes the script's state, so the direct call is made in a child.
AT_HOME = """
if not (child := os.fork()):
    with open("expected", "w") as file:
        file.write(repr(probe(*objects())))
    os._exit(0)
assert os.waitpid(child, 0)[1] == 0
"""

FIRST_SCRIPT = """
READY = False
def prepare():
    global READY
    READY = bool(look())
def second_try(*objects):
    return probe(*objects) if slurmfun.current().attempt > 1 else 1 / 0
def prepared(*objects):
    return READY and probe(*objects)
given = objects()
calls = {{
    "map": cluster.starmap(probe, [given], name="kept").calls[0],
    "argument": cluster.submit(lambda function, objects: function(*objects), probe, given),
    "closure": cluster.submit(lambda function: function(), (lambda own: lambda: probe(*own))(given)),
    "initializer": cluster.starmap(abs, [(given,)], initializer=prepare).wait().resubmit(
        fn=lambda objects: prepared(*objects)
    ).calls[0],
    "corrected": cluster.starmap(lambda *objects: 1 / 0, [given]).wait().resubmit(fn=probe).calls[0],
}}
cluster.starmap(second_try, [given], name="failed").wait()
with cluster.executor(workers=1) as executor:
    executor.submit(look)
    calls["executor"] = executor.submit(probe, *given)
with cluster.executor(workers=1, initializer=prepare) as executor:
    calls["prepared"] = executor.submit(prepared, *given)
for route, call in calls.items():
    print(route, repr(call.result()))
print("here", repr(calls["map"].run_here()))
for name in {generators!r}:
    draw = vars(sys.modules["__main__"])[f"{{name}}_draw"]
    try:
        assert cluster.starmap(draw, [(), ()]).result() == [draw(), draw()]
    except slurmfun.SerializationError as refusal:
        assert name in str(refusal).rpartition(" is a random generator")[0]
"""

OTHER_SCRIPT = """
print("attach", repr(cluster.attach("kept").result()[0]))
print("resubmit", repr(cluster.attach("failed").resubmit().result()[0]))
"""


@locally
@pytest.mark.parametrize("seed", range(16, 16 + int(os.environ.get("SLURMFUN_TEST_SCRIPTS", 10))))
def test_a_made_up_script_gives_the_same_values_by_every_route(place, scripts, tmp_path, seed):
    script = Script(seed, pieces=6 + seed % 4 * 6)
    print(text := script.text())
    for name, source in script.modules.items():
        (tmp_path / f"{name}.py").write_text(source)
    text += AT_HOME + FIRST_SCRIPT.format(generators=script.generators)
    lines = scripts.run(text, place=place).stdout.splitlines()
    lines += scripts.run(OTHER_SCRIPT, place=place).stdout.splitlines()
    routes = ["map", "argument", "closure", "corrected", "executor", "here", "attach", "resubmit"]
    routes += ["initializer", "prepared"]
    expected = (tmp_path / "expected").read_text()
    assert dict(line.split(" ", 1) for line in lines) == dict.fromkeys(routes, expected)
