"""A kernel's first use, with its real check in a real child. The interpreter is the GPU."""

import sys

import pytest

from numfmt.ops import first_use

INTERPRETED = "import sys; from numfmt.autotune import checks; checks.check(sys.argv[1], True)"


@pytest.mark.kernel
def test_a_kernel_that_agrees_with_its_reference_is_admitted(monkeypatch, private_cache):
    monkeypatch.setattr(first_use, "_CHECK", [sys.executable, "-P", "-c", INTERPRETED])
    assert first_use.why_not.__wrapped__("int8") is None
    assert len([*private_cache.glob("*.int8.passed")]) == 1
