"""Typical scripts for JAX and PyTorch give the same values in a job. `scripts/test --frameworks` runs these."""

import textwrap

import pytest
from support import SAME_BY_EVERY_ROUTE, locally

pytestmark = locally

MODULES = {
    "layers": """
        import torch
        SCALE = torch.ones(1)
        net = torch.nn.Linear(1, 1)
        @torch.jit.script
        def double(x: torch.Tensor) -> torch.Tensor:
            return x + x
    """,
    "steps": """
        import jax
        from absl import flags
        flags.DEFINE_integer("width", 1, "How wide.")
        ONES = jax.numpy.ones(1)
        @jax.jit
        def step(x): return x * flags.FLAGS.width
    """,
}

CASES = {
    "PyTorch": """
        import torch, layers
        from layers import double
        torch.set_default_dtype(torch.float64)
        torch.set_float32_matmul_precision("high")
        torch.use_deterministic_algorithms(True)
        torch.backends.cudnn.benchmark = True
        torch.nn.init.ones_(layers.net.weight), torch.nn.init.ones_(layers.net.bias)
        class Net(torch.nn.Module):
            def __init__(self):
                super().__init__()
                self.layer = torch.nn.Linear(2, 1)
            def forward(self, x): return self.layer(x)
        DATA = torch.zeros(4, 2)
        ROW = DATA[0]
        @torch.no_grad()
        def score(net): return net(DATA).sum().item()
        def call():
            torch.manual_seed(0)
            ROW.fill_(1)
            net = Net()
            with torch.enable_grad():
                net(DATA).sum().backward()
            torch.optim.SGD(net.parameters(), 0.1).step()
            options = torch.get_float32_matmul_precision(), torch.are_deterministic_algorithms_enabled()
            modes = torch.is_grad_enabled(), torch.backends.cudnn.benchmark, str(layers.SCALE.dtype)
            return score(net), DATA.sum().item(), options, modes, layers.net(double(layers.SCALE)).item()
        torch.set_grad_enabled(False)
    """,
    "torch.compile": """
        import torch
        @torch.compile(backend="eager")
        def compiled(x): return x * SCALE
        SCALE = 3
        def call(): return compiled(torch.ones(1)).item()
    """,
    "JAX": """
        import dataclasses, functools, jax, steps
        from absl import flags
        jax.config.update("jax_enable_x64", True)
        jax.config.update("jax_default_prng_impl", "rbg")
        EPOCHS = flags.DEFINE_integer("epochs", 1, "How long.")
        flags.FLAGS(["train", "--width=3"])
        @functools.partial(jax.tree_util.register_dataclass, data_fields=["slope"], meta_fields=["name"])
        @dataclasses.dataclass
        class Weights:
            slope: jax.Array
            name: str
        class Pair:
            def __init__(self, *both): self.both = both
        def set_up():
            jax.tree_util.register_pytree_node(Pair, lambda pair: (pair.both, None), lambda _, both: Pair(*both))
        set_up()
        KEY, WEIGHTS = jax.random.key(0), Weights(jax.numpy.ones(2) / 3, "w")
        @jax.jit
        def loss(weights): return (steeper(weights.slope)**2).sum()
        @jax.custom_vjp
        def steeper(x): return x
        steeper.defvjp(lambda x: (x, None), lambda _, slope: (3 * slope,))
        def call():
            drawn, slope = jax.random.uniform(KEY), jax.grad(loss)(WEIGHTS).slope
            leaves = len(jax.tree.leaves(Pair(1, WEIGHTS)))
            return float(drawn), slope.tolist(), leaves, str(steps.ONES.dtype), int(steps.step(2)), EPOCHS.value
    """,
    "Equinox and Flax": """
        import equinox, flax.linen, flax.struct, jax
        class Line(equinox.Module):
            slope: jax.Array
            name: str = equinox.field(static=True, default="line")
            def __call__(self, x): return self.slope * x
        class Deep(equinox.Module):
            lines: list
            def __init__(self, depth): self.lines = [Line(jax.numpy.ones(())) for _ in range(depth)]
        class Deeper(Deep):
            def size(self): return len(self.lines)
        @flax.struct.dataclass
        class State:
            step: int
            name: str = flax.struct.field(pytree_node=False)
        class Node(flax.struct.PyTreeNode):
            state: State
            count: int = 2
        class Layer(flax.linen.Module):
            width: int
            @flax.linen.compact
            def __call__(self, x): return flax.linen.Dense(self.width)(x)
        LINE = Line(jax.numpy.ones(()))
        def call():
            trees = LINE, Deeper(2), Node(State(1, "a"))
            paths = [jax.tree_util.keystr(path) for path, _ in jax.tree_util.tree_leaves_with_path(trees)]
            output = Layer(2).init_with_output(jax.random.key(0), jax.numpy.ones(1))[0]
            return paths, float(jax.grad(lambda line: line(2.0))(LINE).slope), output.tolist()
    """,
    "loguru, polars and mpmath": """
        import mpmath, polars
        from loguru import logger
        logger.add("fit.log")
        bound = logger.bind(stage=1)
        frame = polars.DataFrame({"depth": [2, 4]})
        polars.Config.set_float_precision(2), mpmath.workdps(30).__enter__()
        for parameters in (frame, {"depth": frame["depth"]}):
            assert cluster.sweep(lambda depth: depth, parameters, workers=1).result() == [2, 4]
        def call(): return logger.info("begun"), bound.info("begun"), str(frame / 3), str(mpmath.sqrt(2))
    """,
}


@pytest.mark.parametrize("case", CASES)
def test_a_typical_script_gives_the_same_values(place, scripts, tmp_path, case):
    for name, source in MODULES.items():
        (tmp_path / f"{name}.py").write_text(textwrap.dedent(source))
    assert scripts.run(textwrap.dedent(CASES[case]) + SAME_BY_EVERY_ROUTE, place=place).stdout == "same\n"


def test_a_hook_is_in_force_only_once(place, scripts):
    code = """
        import torch
        torch.nn.modules.module.register_module_forward_hook(lambda module, inputs, output: output + 1)
        def call(): return torch.nn.Identity()(torch.zeros(1)).item()
        with cluster.executor(workers=1) as executor:
            print(*[executor.submit(each).result() for each in (call, lambda: call(), call)], end=" ")
        print(cluster.submit(call).run_here(), call())
    """
    assert scripts.run(code, place=place).stdout == "1.0 1.0 1.0 1.0 1.0\n"


def test_a_loader_that_does_not_shuffle_may_have_a_generator(place, scripts):
    code = """
        import torch
        for shuffle in (False, True):
            loader = torch.utils.data.DataLoader(range(3), shuffle=shuffle, generator=torch.Generator())
            print([bool(each.exception()) for each in cluster.map(lambda _: len([*loader]), "ab", workers=1).calls])
    """
    assert scripts.run(code, place=place).stdout == "[False, False]\n[True, True]\n"


def test_run_here_leaves_the_options_that_cannot_change_any_more(place, scripts):
    code = """
        import jax
        jax.config.update("jax_num_cpu_devices", 2), jax.config.update("jax_enable_x64", True)
        print(len(jax.devices()), cluster.submit(abs, -1).run_here(), jax.config.jax_enable_x64)
    """
    assert scripts.run(code, place=place).stdout == "2 1 True\n"


def test_what_cannot_travel_is_refused_with_its_name_and_the_way_out(place, scripts):
    code = """
        import torch
        noise = torch.Generator().manual_seed(0)
        @torch.jit.script
        def compiled(x: torch.Tensor) -> torch.Tensor: return x + x
        def helper(x): return compiled(x)
        for call in (lambda x: helper(x), lambda x: torch.rand(x, generator=noise)):
            try:
                cluster.map(call, [1, 2])
            except slurmfun.SerializationError as error:
                print(error)
    """
    compiled, drawn = scripts.run(code, place=place).stdout.splitlines()
    assert ("uses 'compiled'" in compiled, "Define it in a module" in compiled) == (True, True)
    assert drawn.startswith("noise is a random generator")
