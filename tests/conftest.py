import os

import jax
import pytest
from hypothesis import settings

from numfmt.ops import blackwell

# The scripts here hold no test, and import peers that may be absent.
collect_ignore = ["interop.py", "llm/write_golden.py", "lossless/against_zipnn.py"]

# XLA's CPU threads. The interpreter needs more than a kernel has warpgroups, whatever the cores.
os.environ.setdefault("PJRT_NPROC", "8")

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and jax.default_backend() != "gpu":
        pytest.skip("needs a GPU")
    if item.get_closest_marker("kernel") and jax.__version_info__ < (0, 11, 2):
        pytest.skip("kernels need jax 0.11.2 or later")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    required = os.environ.get("NUMFMT_REQUIRE_KERNELS") and item.get_closest_marker("kernel")
    if required and report.skipped:
        report.outcome, report.longrepr = "failed", f"a kernel test was skipped: {report.longrepr}"
    return report


@pytest.fixture(autouse=True)
def private_cache(tmp_path, monkeypatch):
    """Keep admission records out of the user's cache."""
    monkeypatch.setenv("NUMFMT_CACHE", str(tmp_path / "cache"))


@pytest.fixture
def no_race(capfd):
    """jax 0.11.2's interpreter prints a race, and raises nothing."""
    yield
    assert "RACE" not in capfd.readouterr().out


@pytest.fixture
def accelerator(monkeypatch):
    """Take the paths of a Blackwell, on whatever is here."""
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    monkeypatch.setattr(blackwell, "is_here", lambda: True)
    yield
    jax.clear_caches()
