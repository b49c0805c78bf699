"""A run that is opened by another minor version of Python than the one that stored it."""

import pytest
from support import locally

import slurmfun
from slurmfun._program import other_python

pytestmark = locally

STORE = """
    class Reading:
        def twice(self): return 2
    class Spoilt(Exception):
        def __str__(self): return "it is spoilt"
    def make(kind):
        if kind == "error":
            raise Spoilt
        large = (bytes(3 << 20), lambda: 1)
        return {"data": [1, "a"], "instance": Reading(), "function": lambda: 1, "large": large}[kind]
    cluster.map(make, ["data", "instance", "function", "large", "error"], name="made").wait()
    cluster.map(callable, [lambda: 1], name="given").wait()
"""


def test_data_loads_and_bytecode_is_refused(place, scripts, monkeypatch):
    scripts.run(STORE, place=place)
    stored_by = other_python.THIS_VERSION
    monkeypatch.setattr(other_python, "THIS_VERSION", "3.99")
    advice = f"stored by Python {stored_by}, and this is Python 3.99. Load it with Python {stored_by}."

    data, *refused, raised = place.cluster.attach("made").result(return_exceptions=True)
    assert data == [1, "a"]
    assert [(type(error), advice in str(error)) for error in refused] == [(slurmfun.SerializationError, True)] * 3
    assert (type(raised), "it is spoilt" in str(raised)) == (slurmfun.RemoteError, True)
    with pytest.raises(slurmfun.SerializationError, match=advice):
        place.cluster.attach("given").calls[0].arguments()
