import collections
import functools
import gc
import importlib.util
import os
from pathlib import Path

import jax
import pytest

from numfmt.native import library
from numfmt.ops import blackwell
from numfmt.quant import platforms
from pallas_kernels import architectures
from tests.support import forget_traces

CACHE = Path(__file__).parents[1] / ".cache"
# Tests spend most of their time compiling small programs, and these make that three times as fast.
QUICK_COMPILER = (
    "--xla_backend_optimization_level=0 --xla_llvm_disable_expensive_passes=true "
    "--xla_cpu_parallel_codegen_split_count=1 "
    "--xla_backend_extra_options=xla_cpu_disable_new_fusion_emitters=true"
)

if importlib.util.find_spec("hypothesis"):  # the kernels' own tests run without it
    from hypothesis import settings

    settings.register_profile(
        "seeded", derandomize=True, deadline=None, max_examples=25, database=None
    )
    settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--optimized", action="store_true", help="compile as users' programs are")


def pytest_configure(config):
    """Workers and other child processes inherit all this."""
    gc.set_threshold(100_000)
    if hasattr(config, "workerinput"):
        return
    # XLA's CPU threads. The interpreter needs more than a kernel has warpgroups, on any machine.
    os.environ.setdefault("PJRT_NPROC", "8")
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    if os.environ.get("JAX_PLATFORMS") == "cpu" and not config.getoption("optimized"):
        os.environ.setdefault("XLA_FLAGS", QUICK_COMPILER)
    for name, value in {
        "jax_compilation_cache_dir": str(CACHE / "jax"),
        "jax_traceback_in_locations_limit": 0,
        "jax_persistent_cache_min_compile_time_secs": 0.02,
    }.items():
        jax.config.update(name, value)
        os.environ[name.upper()] = str(value)
    os.environ["NUMFMT_CACHE"] = str(CACHE)
    library.why_not()  # builds the kernels once, for all


def mark_unsampled_cases(items):
    """Of a test that is marked `sampled(n)`, CI runs n evenly spaced cases, up to the last."""
    cases = collections.defaultdict(list)
    for item in items:
        is_in_ci = not (item.get_closest_marker("thorough") or item.get_closest_marker("gpu"))
        if is_in_ci and item.get_closest_marker("sampled"):
            cases[item.function].append(item)
    for each in cases.values():
        (count,) = each[0].get_closest_marker("sampled").args
        kept = {len(each) - 1 - index * len(each) // count for index in range(count)}
        for index, item in enumerate(each):
            if index not in kept and not item.get_closest_marker("compiler"):
                item.add_marker("thorough")


@pytest.hookimpl(tryfirst=True)  # so that `-m` sees the marks that this adds
def pytest_collection_modifyitems(items):
    mark_unsampled_cases(items)
    architecture = architectures.target()
    lacking = {
        "hopper": architecture != architectures.HOPPER,
        "tma": not architectures.has_tma(architecture),
    }
    items[:] = [
        item
        for item in items
        if not item.get_closest_marker("gpu")
        or not any(lacking.get(m.name) for m in item.iter_markers())
    ]
    items.sort(key=lambda item: not item.get_closest_marker("slow"))  # so that workers end together


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and jax.default_backend() != "gpu":
        pytest.skip("needs a GPU")
    if item.get_closest_marker("kernel") and jax.__version_info__ < (0, 11, 2):
        pytest.skip("kernels need jax 0.11.2 or later")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    of_kernels = item.get_closest_marker("kernel") or "native" in getattr(item, "fixturenames", ())
    if os.environ.get("NUMFMT_REQUIRE_KERNELS") and of_kernels and report.skipped:
        report.outcome, report.longrepr = "failed", f"a kernel test was skipped: {report.longrepr}"
    return report


@pytest.fixture(autouse=True)
def private_cache(tmp_path_factory, monkeypatch):
    """Each test has its own tuning records. All share the native kernels."""
    folder = tmp_path_factory.mktemp("cache")
    (folder / "native").symlink_to(CACHE / "native")
    monkeypatch.setenv("NUMFMT_CACHE", str(folder))
    return folder


@pytest.fixture(autouse=True)
def quick_mosaic(request, monkeypatch):
    """Mosaic prints a whole operation each time it names one, which is most of its compile time."""
    if request.node.get_closest_marker("kernel") and not request.config.getoption("optimized"):
        site = importlib.import_module("jax.experimental.mosaic.gpu.layout_inference").ValueSite
        name = functools.cache(site.__str__)
        monkeypatch.setattr(site, "__str__", lambda self: name(self))


@pytest.fixture
def native():
    if obstacle := library.why_not():
        pytest.skip(obstacle)


@pytest.fixture
def no_race(capfd):
    """jax 0.11.2's interpreter prints a race, and raises nothing."""
    yield
    assert "RACE" not in capfd.readouterr().out


@pytest.fixture
def blackwell_here(monkeypatch):
    monkeypatch.setattr(blackwell, "is_here", lambda: True)


@pytest.fixture
def as_on_a_gpu(monkeypatch):
    """Take a GPU's paths, on whatever is here."""

    def on_platforms(*operands, **branches):
        return (branches.get("cuda") or branches["default"])(*operands)

    monkeypatch.setattr(platforms, "likely_platform", lambda _: "cuda")
    monkeypatch.setattr(platforms, "on_platforms", on_platforms)
    forget_traces()
    yield
    forget_traces()
