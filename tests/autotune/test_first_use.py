"""A kernel's first use, with its real check in a real child. The interpreter is the GPU."""

import functools
import os
import socket
import subprocess
import sys
import types

import jax
import pytest

from numfmt.ops.backends.weight_kernels import Quantized
from numfmt.ops.gpu import cards, checks, first_use

INTERPRETED = """
import functools, sys
from numfmt.ops.gpu import checks, first_use
checks.check = functools.partial(checks.check, interpret=True)
first_use.serve(sys.argv[1])
"""
why_not = first_use.why_not.__wrapped__


def checked_by(script, monkeypatch):
    monkeypatch.setattr(first_use, "_CHECK", [sys.executable, "-P", "-c", script])


def card(ordinal):
    return types.SimpleNamespace(platform="gpu", local_hardware_id=ordinal, process_index=0)


@pytest.mark.kernel
def test_a_kernel_that_agrees_with_its_reference_is_admitted(monkeypatch, private_cache):
    checked_by(INTERPRETED, monkeypatch)
    assert why_not(Quantized("int8"), jax.devices()[0]) is None
    assert len([*private_cache.glob("*.passed")]) == 1


@pytest.mark.parametrize(("shown", "expected"), [(None, "1"), ("4, GPU-7f,2", "GPU-7f")])
def test_the_child_sees_only_the_card_in_use(shown, expected, monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    if shown:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", shown)
    checked_by("import os; print('saw', os.environ['CUDA_VISIBLE_DEVICES']); exit(1)", monkeypatch)
    monkeypatch.setattr(cards, "_PROBE", [sys.executable, "-c", ""])
    with pytest.warns(UserWarning, match=f"saw {expected}$"):
        why_not(Quantized("int8"), cards.in_use(card(1)))


@pytest.mark.parametrize("is_right", [True, False])
def test_a_card_in_exclusive_mode_is_checked_in_this_process(is_right, monkeypatch, recwarn):
    busy = "exit('CUDA_ERROR_DEVICE_UNAVAILABLE')"
    checked_by(busy, monkeypatch)
    monkeypatch.setattr(cards, "_PROBE", [sys.executable, "-c", busy])
    in_a_thread = functools.partial(cards.in_a_thread, jax.devices()[0])
    monkeypatch.setattr(cards, "in_a_thread", lambda _, function: in_a_thread(function))

    def check(kernel):
        if float(jax.numpy.ones(())) != is_right:  # which fails within a trace
            raise ValueError("wrong result")

    monkeypatch.setattr(checks, "check", check)
    found = []
    jax.make_jaxpr(lambda: found.append(why_not(Quantized("int8"), card(0))))()
    assert found == [None] if is_right else "wrong result" in found[0]
    assert len(recwarn) == (not is_right)


@pytest.mark.slow
def test_the_processes_of_a_job_agree(pytestconfig, tmp_path):
    with socket.socket() as free:
        free.bind(("localhost", 0))
        port = str(free.getsockname()[1])
    children = [
        subprocess.Popen(
            [sys.executable, "-m", "tests.autotune.in_two_processes", port, index],
            stdout=subprocess.PIPE,
            text=True,
            cwd=pytestconfig.rootpath,
            env=os.environ | {"NUMFMT_CACHE": str(tmp_path / index)},
        )
        for index in "01"
    ]
    try:
        first, second = (child.communicate(timeout=100)[0].splitlines() for child in children)
    finally:
        for child in children:
            child.kill()
    first, second = ([line for line in each if line.startswith(">")] for each in (first, second))
    assert first[:3] == second[:3]
    assert "stages=7" in first[0] and "passed its check" in first[1]
    assert "in process 1, wrong result" in first[2]
    assert "passed its check" in first[3] and "other processes already use" in second[3]
