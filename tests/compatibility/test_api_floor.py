"""The check of the public API notices each kind of breach, and lets additions pass."""

import types

import pytest
from api_floor import breaches


def module_of(source):
    module = types.ModuleType("today")
    exec(f"import dataclasses as _dataclasses, enum as _enum, typing as _typing\n{source}", vars(module))
    vars(module).setdefault("__all__", [name for name in vars(module) if not name.startswith("_")])
    return module


@pytest.mark.parametrize(
    ("line", "source", "breach"),
    [
        ("f (a)", "def g(a): ...", "it is gone"),
        ("f (a)", "def f(a): ...\n__all__ = []", "it is gone"),
        ("f (a)", "f = 1", "it cannot be called"),
        ("f (a, b=1)", "def f(a): ...", "b is gone"),
        ("f (a)", "def f(b): ...", "a is gone"),
        ("f (a, *, b=1)", "def f(a, **options): ...", "b is gone"),
        ("f (a, **options)", "def f(a): ...", "options is gone"),
        ("f (a, *rest)", "def f(a): ...", "rest is gone"),
        ("f (a, b)", "def f(b, a): ...", "the positions have changed"),
        ("f (a, b=1)", "def f(a, new=0, b=1): ...", "the positions have changed"),
        ("f (a, *rest)", "def f(a, new=0, *rest): ...", "the positions have changed"),
        ("f (a, b=1)", "def f(a, *, b=1): ...", "b is now keyword-only"),
        ("f (a)", "def f(a, /): ...", "a is now positional-only"),
        ("f (fn, /, **kwargs)", "def f(fn, **kwargs): ...", "fn is now positional or keyword"),
        ("f (a=1)", "def f(a): ...", "a is now required"),
        ("f (a=1)", "def f(a=2): ...", "a has another default"),
        ("f (a=False)", "def f(a=0): ...", "a has another default"),
        ("f (a)", "def f(a, *, new): ...", "new is new and required"),
        ("f (**kwargs)", "def f(*, new=0, **kwargs): ...", "new takes a keyword from the user's function"),
        ("f async (a)", "def f(a): ...", "it is no longer async"),
        ("f (a)", "async def f(a): ...", "it is now async"),
        ("C.m (self)", "class C: ...", "it is gone"),
        ("C.m (self, a=1)", "class C:\n def m(self): ...", "a is gone"),
        ("C.m (self)", "class C:\n m = property()", "it cannot be called"),
        ("C.x", "class C:\n y: int", "it is gone"),
        ("C.x", "class C:\n def x(self): ...", "it is now a method"),
        ("C (a)", "class C:\n def __init__(self, a): ...", "a is no longer a field"),
        ("Options.keys", "class Options(_typing.TypedDict, total=False):\n mem: str", "it is gone"),
        ("Options.mem", "class Options(_typing.TypedDict):\n mem: str", "it is now required"),
        ("E < B, ValueError", "class B(Exception): ...\nclass E(B): ...", "it is no longer a ValueError"),
        ("E < B", "class B(Exception): ...\nclass E(Exception): ...", "it is no longer a B"),
        ("S = a, b", "S = _enum.StrEnum('S', 'a')", "its members have gone or moved"),
        ("S = a, b", "S = _enum.StrEnum('S', 'b a')", "its members have gone or moved"),
        ("S = a", "S = _enum.Enum('S', {'a': 'a'})", "a no longer equals its name"),
    ],
)
def test_a_breach_is_noticed(line, source, breach):
    assert breach in breaches(line, module_of(source))


@pytest.mark.parametrize(
    ("line", "source"),
    [
        ("f (a, /, b=(), *rest, c=None, **options)", "def f(a: int, /, b=(), *rest, c=None, **options) -> int: ..."),
        ("f async (a)", "async def f(a, new=1, *rest, newer=2, **options): ..."),
        ("f (a, /, b, *, c=1)", "def f(a, b=0, c=1): ..."),
        ("f (**options)", "def f(*, new=0, **options): ..."),
        ("C.m (self)", "class B:\n def m(self): ...\nclass C(B): ..."),
        ("C.x", "class C:\n x: int"),
        ("C.x", "class C:\n x = property()"),
        ("C (a, b=None)", "C = _dataclasses.make_dataclass('C', ['a', ('b', int, None), ('new', int, 0)])"),
        ("Options.mem", "class Options(_typing.TypedDict, total=False):\n mem: str\n new: str"),
        ("E < B", "class B(Exception): ...\nclass Between(B): ...\nclass E(Between, OSError): ..."),
        ("S = a, b", "S = _enum.StrEnum('S', 'a new b')"),
    ],
)
def test_an_addition_passes(line, source):
    assert breaches(line, module_of(source)) == []
