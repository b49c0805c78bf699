"""Makes up scripts from a seed, out of the things that scripts define.

Each piece of a script offers *terms*, which are expressions that give a number, and later pieces use the earlier ones'
terms and objects at random. It also offers *changes*, which are statements that alter what its terms give. Some pieces
write modules, register things, set the options of libraries or hold random generators.
"""

import random
import textwrap

HEAD = """
import abc, collections, dataclasses, decimal, enum, functools, mimetypes, random, types, typing, warnings, weakref
T = typing.TypeVar("T")
"""


class Script:
    def __init__(self, seed, pieces):
        self.random = random.Random(seed)
        self.lines, self.terms, self.changes = [HEAD], ["1"], []
        self.objects = []  # Expressions for instances that have `size()`, and a repr that shows their state.
        self.modules = {}  # The source of each, by its name.
        self.generators = []  # The names of those that the probe may draw from.
        self.keys = []  # Those of them that can be hashed.
        for number in range(pieces):
            self.random.choice(PIECES if number % 3 else SURROUNDINGS)(self, f"p{number}")
            if self.changes and self.random.random() < 0.3:
                self.add(self.random.choice(self.changes))

    def add(self, code, *, terms=(), changes=(), objects=(), keys=()):
        self.lines.append(textwrap.dedent(code))
        self.terms += terms
        self.changes += changes
        self.objects += [*objects, *keys]
        self.keys += keys
        self.terms += [f"{each}.size()" for each in (*objects, *keys)]

    def module(self, name, code):
        self.modules[name] = textwrap.dedent(code)
        self.add(f"import {name}")

    def some(self, *statements):
        for statement in self.random.sample(statements, self.random.randint(1, len(statements))):
            self.add(statement)

    def term(self):
        return self.random.choice(self.terms)

    def number(self):
        return self.random.randint(2, 9)

    def object(self, otherwise="None"):
        return self.random.choice([*self.objects, otherwise])

    def text(self):
        """It defines `probe`, which looks at terms before and after each change, and `OBJECTS`."""
        terms = self.random.sample(self.terms, min(len(self.terms), 25))
        changes = self.random.sample(self.changes, min(len(self.changes), 8))
        looks = "".join(f"    {change}\n    seen.append(look())\n" for change in changes)
        objects = self.random.sample(self.objects, min(len(self.objects), 8))
        return "\n".join(
            [
                *self.lines,
                f"def look(): return [{', '.join(terms)}]",
                f"def probe(*objects):\n    seen = [look()]\n{looks}",
                "    return seen, [each.size() for each in objects], objects",
                f"def objects(): return [{', '.join(objects)}]",
            ]
        )


def variable(s, n):
    s.add(f"{n} = {s.number()}\ndef bump_{n}():\n    global {n}\n    {n} += 1", terms=[n], changes=[f"bump_{n}()"])


def shared_list(s, n):
    code = f"{n} = [{s.number()}]\n{n}_all = {{'first': {n}, 'other': {s.object()}}}"
    s.add(
        code, terms=[f"sum({n})", f"len({n}_all['first'])"], changes=[f"{n}.append(2)", f"{n}_all['first'].append(3)"]
    )


def views(s, n):
    code = f"""
        {n} = {{"a": {s.number()}}}
        {n}_proxy, {n}_values = types.MappingProxyType({n}), {n}.values()
    """
    s.add(code, terms=[f"{n}_proxy['a']", f"sum({n}_values)"], changes=[f"{n}['a'] += 1"])


def closures(s, n):
    code = f"""
        def make_{n}(count):
            def add():
                nonlocal count
                count += 1
            return add, lambda extra={s.term()}: count + extra + {s.term()}
        add_{n}, get_{n} = make_{n}({s.number()})
    """
    s.add(code, terms=[f"get_{n}()"], changes=[f"add_{n}()"])


def recursion(s, n):
    code = f"""
        def even_{n}(k): return {s.term()} if k == 0 else odd_{n}(k - 1)
        def odd_{n}(k): return {s.number()} if k == 0 else even_{n}(k - 1) + 1
    """
    s.add(code, terms=[f"even_{n}({s.number()})"])


def decorator(s, n):
    code = f"""
        def scaled_{n}(function):
            @functools.wraps(function)
            def wrapper(): return function() * wrapper.factor
            wrapper.factor = {s.number()}
            return wrapper
        @scaled_{n}
        def {n}(): return {s.term()} % 100
    """
    s.add(code, terms=[f"{n}()", f"{n}.__wrapped__()"], changes=[f"{n}.factor += 1"])


def cache(s, n):
    code = f"""
        @functools.{s.random.choice(["cache", "lru_cache(maxsize=8)"])}
        def {n}(k): return {s.number()} if k < 2 else {n}(k - 1) + {n}(k - 2)
    """
    s.add(code, terms=[f"{n}({s.number()})"])


def dispatch(s, n):
    code = f"""
        @functools.singledispatch
        def {n}(value): return {s.number()}
        @{n}.register(int)
        def _(value): return value + {s.term()}
        {n}.register(type({s.object("1.5")}), lambda value: 11)
    """
    s.add(code, terms=[f"{n}(1)", f"{n}('')", f"{n}({s.object()})"])


def own_instances(s, n):
    code = f"""
        class {n}:
            scale = {s.number()}
            def __init__(self, x): self.x = x
            def __getstate__(self): return {{"scaled": self.x * {n}_FACTOR}}
            def __setstate__(self, state): self.x = state["scaled"] // {n}_FACTOR
            def __eq__(self, other): return type(other) is type(self) and self.x == other.x
            def __hash__(self): return hash(self.x)
            def __repr__(self): return f"{n}({{self.x}})"
            def size(self): return self.x * self.scale + self.ZERO.x + {n}_UNIT.x + {n}_COSTS[{n}(1)] + {s.term()}
        {n}.ZERO, {n}_UNIT = {n}({s.number()}), {n}({s.number()})
        {n}_COSTS = collections.defaultdict(int, {{{n}(1): {s.number()}}})
        {n}_FACTOR = {s.number()}
    """
    s.add(code, keys=[f"{n}({s.number()})"], changes=[f"{n}.scale += 1", f"{n}_COSTS[{n}(1)] += 1"])


def number_subclass(s, n):
    code = f"""
        class {n}(int):
            def __new__(cls, x): return super().__new__(cls, x - cls.offset)
            def __getnewargs__(self): return (self + self.offset,)
            offset = {s.number()}
            def size(self): return self + {n}_LIMIT
        {n}_LIMIT = {n}({s.number()})
    """
    s.add(code, keys=[f"{n}({s.number()})"])


def inheritance(s, n):
    code = f"""
        class {n}_Base({s.random.choice(["", "abc.ABC", "typing.Generic[T]"])}):
            rate, kinds = 1, []
            def __init_subclass__(cls): cls.kinds.append(cls.label)
            def __repr__(self): return type(self).__name__
            def size(self): return self.rate + len(self.kinds) + {s.term()}
            @classmethod
            def family(cls): return sum(i * c.label for i, c in enumerate(cls.__subclasses__()))
        class {n}_Unused({n}_Base):
            label = {s.number()}
        class {n}({n}_Base):
            zeta, rate, label, held = 3, 1, {s.number()}, {s.object()}
            def size(self): return super().size() * 2
            @property
            def order(self): return [name for name in vars({n}) if name[0] != "_"].index("label")
    """
    s.add(code, objects=[f"{n}()"], terms=[f"{n}().order", f"{n}_Base.family()"], changes=[f"{n}_Base.rate += 1"])


def metaclass(s, n):
    code = f"""
        class {n}_Meta(type):
            def __init__(cls, *arguments): cls.count = len([name for name in vars(cls) if name[0] != "_"])
            def __len__(cls): return cls.count
        class {n}(metaclass={n}_Meta):
            a = b = 0
            def __repr__(self): return "{n}"
            def size(self): return len(type(self)) + {s.term()}
    """
    s.add(code, objects=[f"{n}()"])


def dataclass(s, n):
    frozen, slots = s.random.random() < 0.7, s.random.random() < 0.5
    code = f"""
        @dataclasses.dataclass(frozen={frozen}, slots={slots})
        class {n}({s.random.choice(["", "typing.Generic[T]"])}):
            x: int
            held: object = {s.random.choice([*s.keys, "None"])}
            more: tuple = dataclasses.field(default_factory=tuple, metadata={{"weight": {s.number()}}})
            def size(self):
                weight = dataclasses.fields(self)[2].metadata["weight"]
                return self.x + weight + (self == {n}_DEFAULT) + (self.held is not None and self.held.size())
        {n}_DEFAULT = {n}({s.number()})
    """
    made = [f"{n}({s.number()})", f"dataclasses.replace({n}_DEFAULT)"]
    s.add(code, **{"keys" if frozen else "objects": made}, changes=[] if frozen else [f"{n}_DEFAULT.x += 1"])


def slots(s, n):
    code = f"""
        class {n}:
            __slots__ = ("x", "__hidden")
            def __init__(self, x): self.x = self.__hidden = x
            def __repr__(self): return f"{n}({{self.x}})"
            def size(self): return self.x + self.__hidden + {n}_ONE.x + hasattr(self, "__dict__")
        {n}_ONE = {n}(1)
    """
    s.add(code, objects=[f"{n}({s.number()})"], changes=[f"{n}_ONE.x += 1"])


def named_tuple(s, n):
    head = s.random.choice(
        [
            f"(typing.NamedTuple):\n    x: int\n    y: int = {s.number()}",
            "(collections.namedtuple('Pair', 'x y', defaults=[2])):",
        ]
    )
    code = f"class {n}{head}\n    def size(self): return self.x * self.y + (self in {n}_SEEN)\n"
    code += f"{n}_SEEN = {{{n}(2), {n}(3)}}"
    s.add(code, keys=[f"{n}({s.number()})", f"{n}(2)._replace(x=3)"], changes=[f"{n}_SEEN.clear()"])


def enumeration(s, n):
    code = f"""
        class {n}(enum.Enum):
            A = ALIAS = ({s.number()}, {s.random.choice([*s.keys, "None"])})
            B = (10, None)
            def __init__(self, x, held): self.x, self.held = x, held
            def __repr__(self): return self.name
            def size(self): return self.x + {n}_TABLE[self] + ({n}(self.value) is self) + len({n}.__members__)
        {n}_TABLE = {{{n}.A: {s.term()}, {n}.B: 2}}
    """
    s.add(code, keys=[f"{n}.ALIAS", f"{n}['B']"], changes=[f"{n}_TABLE[{n}.A] += 1"])


def flags(s, n):
    code = f"""
        class {n}(enum.{s.random.choice(["Flag", "IntFlag"])}):
            A, B, C = enum.auto(), enum.auto(), enum.auto()
            def size(self): return self.value + (self is {n}_BOTH) + (~self).value
        {n}_BOTH = {n}.A | {n}.C
    """
    s.add(code, keys=[f"({n}.A | {n}.C)", f"{n}.B"])


def weak_set(s, n):
    code = f"""
        class {n}:
            alive = weakref.WeakSet()
            def __init__(self): self.alive.add(self)
        {n}_unused, {n}_used = {n}(), [{n}(), {n}()]
    """
    s.add(code, terms=[f"(len({n}.alive) + 0 * len({n}_used))"])


def sentinel(s, n):
    code = f"{n} = object()\ndef is_{n}(value={n}): return int(value is {n})"
    s.add(code, terms=[f"is_{n}()", f"is_{n}({n})"])


def precision(s, n):
    s.add(f"decimal.getcontext().prec = {s.number()}", terms=["len(str(decimal.Decimal(1) / 3))"])


def lookup(s, n):
    code = f"{n}_RATE = {s.number()}\ndef {n}_helper(): return {s.term()}\ndef {n}(name): return globals().get(name, 0)"
    s.add(code, terms=[f"{n}('{n}' + '_RATE')", f"{n}('{n}' + '_helper')()"])


def configured_module(s, n):
    code = f"""
        import collections, threading, types
        RATE, SIZES, TABLE = {s.number()}, [1], {{"a": 1, "b": {{"inner": 2}}}}
        options, LOCK, _mode, HELD = types.SimpleNamespace(scale=1), threading.Lock(), 0, None
        class Settings:
            depth = 1
        settings = Settings()
        def set_mode(mode):
            global _mode
            _mode = mode
        def total(extra=1):
            with LOCK:
                first = ord(next(iter(TABLE))) + TABLE["b"]["inner"] + len(TABLE)
                return RATE + sum(SIZES) + first + options.scale + _mode + settings.depth + extra
    """
    s.module(n, code)
    s.some(
        f"{n}.RATE = {s.term()}",
        f"{n}.SIZES.insert(0, {s.number()})",
        f"{n}.TABLE['b']['inner'] = {s.number()}",
        f"{n}.TABLE['a'] = {n}.TABLE.pop('a')",
        f"{n}.options.scale = {s.number()}",
        f"{n}.set_mode({s.number()})",
        f"{n}.Settings.depth = {s.number()}",
        f"{n}.total.__defaults__ = ({s.number()},)",
        f"{n}.HELD = {s.object()}",
    )
    terms = [f"{n}.total()", f"({n}.HELD is not None and {n}.HELD.size())", f"len({n}_SIZES)"]
    s.add(f"from {n} import SIZES as {n}_SIZES", terms=terms, changes=[f"{n}_SIZES.append(2)", f"{n}.set_mode(1)"])


def copying_module(s, n):
    s.module(f"{n}_config", "WIDTH = 1")
    s.add(f"{n}_config.WIDTH = {s.number()}" * s.random.randint(0, 1))
    s.module(n, f"from {n}_config import WIDTH\nAREA = WIDTH * WIDTH")
    s.add(f"{n}_config.WIDTH += {s.number()}", terms=[f"{n}.AREA", f"{n}_config.WIDTH"])


def registry(s, n):
    code = """
        ALL = []
        def register(function):
            ALL.append(function)
            return function
        class Plugin:
            def __init_subclass__(cls): ALL.append(lambda: len(cls.__name__))
    """
    s.module(n, code)
    s.module(f"{n}_plugin", f"import {n}\n{n}.register(lambda: {s.number()})")
    s.some(f"@{n}.register\ndef {n}_own(): return {s.term()} % 100", f"class {n}_Own({n}.Plugin): pass")
    s.add("", terms=[f"sum(at * each() for at, each in enumerate({n}.ALL, 1))"], changes=[f"{n}.register(int)"])


def registration(s, n):
    statement = f"mimetypes.add_type('x/{'y' * s.number()}', '.{n}')"
    if s.random.random() < 0.5:
        s.module(n, f"import mimetypes\n{statement}")
    else:
        s.add(statement)
    s.add("", terms=[f"len(mimetypes.guess_type('a.{n}')[0])"])


def library_options(s, n):
    code = f"""
        import numpy
        numpy.set_printoptions(precision={s.number()})
        numpy.seterr(divide={s.random.choice(["raise", "ignore", "warn"])!r})
        warnings.filterwarnings({s.random.choice(["error", "ignore"])!r}, "divide", RuntimeWarning)
        def {n}():
            try:
                return int(numpy.ones(1)[0] / 0 > 0)
            except (FloatingPointError, RuntimeWarning) as error:
                return len(type(error).__name__)
    """
    s.add(code, terms=[f"{n}()", "len(str(numpy.ones(1) / 3))"])


def generator(s, n):
    made = f"random.Random({s.number()})"
    if s.random.random() < 0.5:  # The call seeds it, so it is of no concern.
        return s.add(
            f"{n} = {made}\ndef {n}_draw():\n    {n}.seed(1)\n    return {n}.randrange(99)", terms=[f"{n}_draw()"]
        )
    s.generators.append(n)
    if s.random.random() < 0.5:
        s.module(f"{n}_home", f"import random\n{n} = {made}\ndef draw(): return {n}.randrange(9999)")
        return s.add(f"def {n}_draw(): return {n}_home.draw()")
    return s.add(f"{n} = {{'held': [{made}]}}\ndef {n}_draw(): return {n}['held'][0].randrange(9999)")


SURROUNDINGS = [configured_module, copying_module, registry, registration, library_options, generator]
PIECES = [
    *(variable, shared_list, views, closures, recursion, decorator, cache, dispatch, own_instances, number_subclass),
    *(inheritance, metaclass, dataclass, dataclass, slots, named_tuple, enumeration, flags, weak_set, sentinel),
    *(precision, lookup),
]
