import gc
import os

import pytest
from hypothesis import HealthCheck, settings

from jitdnn.codegen.kernel import generate
from jitdnn.runtime import cache, code, lowered, plan_revision
from tests.sweeps import spare_cases
from tests.targets import CPUS, planning_for

settings.register_profile(
    "repeatable", derandomize=True, deadline=None, suppress_health_check=[HealthCheck.too_slow]
)
settings.load_profile("repeatable")


def pytest_addoption(parser):
    parser.addoption("--stress", action="store_true", help="run whole sweeps and long forms")


def pytest_configure(config):
    if config.getoption("--stress"):
        settings.register_profile("long", settings.get_profile("repeatable"), max_examples=400)
        settings.load_profile("long")


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    if not config.getoption("--stress") and (spare := spare_cases(items)):
        config.hook.pytest_deselected(items=[item for item in items if item in spare])
        items[:] = [item for item in items if item not in spare]


@pytest.fixture
def stress(request):
    """Whether a test should take its long form."""
    return request.config.getoption("--stress")


@pytest.fixture
def batch_sizes(stress):
    """1 to 200. Planning them all for every CPU takes minutes, so the short form skips some."""
    return range(1, 201) if stress else [*range(1, 25), *range(25, 201, 13)]


@pytest.fixture
def kernels(request):
    """Under `every_target`, plans for each CPU in turn, and gives the kernels that are wanted."""
    with planning_for(CPUS[request.param]) as wanted:
        yield wanted


def pytest_collection_finish():
    """Spares every later garbage collection a walk through all that was imported."""
    gc.freeze()


@pytest.fixture(scope="session", autouse=True)
def temporary_disk_cache(tmp_path_factory):
    """Keeps the tests, and the processes that they start, out of the user's cache."""
    own = tmp_path_factory.getbasetemp()
    shared_by_workers = own.parent if "PYTEST_XDIST_WORKER" in os.environ else own
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("JITDNN_CACHE_DIR", str(shared_by_workers / "cache"))
        yield


@pytest.fixture(autouse=True)
def see_each_layer_anew():
    """Which kernel a size gets depends on the sizes before it, which must not be another test's."""
    cache.first_sizes.clear()
    plan_revision.advance()


@pytest.fixture(autouse=True)
def write_each_kernel_once():
    """A check asks for a kernel's scratch size, its code and its plan, and each writes the IR."""
    listings = {}

    def remembered(kernel):
        if (key := repr(kernel)) not in listings:
            listings[key] = generate(kernel)
        return listings[key]

    with pytest.MonkeyPatch.context() as patch:
        for module in lowered, code:
            patch.setattr(module, "generate", remembered, raising=False)
        yield
