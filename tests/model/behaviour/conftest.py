import pytest
from world import Command, Stage, World


@pytest.fixture(autouse=True)
def world(home):
    with World() as world:
        yield world
    print(*world.history[-100:], sep="\n")  # pytest shows this if the test has failed.


@pytest.fixture
def cluster(world, request):
    return world.new_cluster("host") if getattr(request, "param", None) == "ssh" else world.cluster


@pytest.fixture
def slurm(world):
    return world.slurm


@pytest.fixture
def stage(world):
    return Stage()


@pytest.fixture
def cli(world):
    return Command(world)
