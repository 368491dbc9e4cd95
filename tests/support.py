import concurrent.futures
import dataclasses
import multiprocessing
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

from numfmt.ops import prepared, product
from numfmt.ops.attention import function as attention
from numfmt.quant import conversion
from pallas_kernels import architectures

SHARED = Path(__file__).parents[2] / "shared"
ML_FLOATS = [name for name in dir(ml_dtypes) if name.startswith(("float8", "float6", "float4"))]
EVERYWHERE = [
    pytest.param(True, marks=pytest.mark.kernel, id="interpreted"),
    pytest.param(False, marks=pytest.mark.gpu, id="gpu"),
]


def shared(relative):
    """A file of the reference data beside the checkout; the test skips without it."""
    if not (SHARED / relative).exists():
        pytest.skip(f"no reference data: {relative}")
    return SHARED / relative


def here(config, interpret):
    """A weight-only setting, with the mma body if the GPU at hand has no other."""
    return dataclasses.replace(config, mma=True) if architectures.needs_mma(interpret) else config


def in_a_new_process(function, *arguments):
    """A process can compile kernels for only one architecture."""
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def forget_traces():
    """Of the functions that choose a back end's paths. Clearing all would slow later tests."""
    for function in (
        attention._attend,
        product._matmul,
        prepared._prepare,
        prepared._side_by_side,
        conversion._quantize,
    ):
        function.clear_cache()


def on_every_jax(cases, *chosen):
    """`cases` as parameters, of which the chosen ones are marked `compiler`."""
    return [pytest.param(case, marks=[pytest.mark.compiler] * (case in chosen)) for case in cases]


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(np.float32)


def assert_same_floats(actual, expected):
    actual, expected = np.asarray(actual, np.float32), np.asarray(expected, np.float32)
    bits = (np.where(np.isnan(a), np.float32("nan"), a).view(np.uint32) for a in (actual, expected))
    np.testing.assert_array_equal(*bits, strict=True)


def relative_error(actual, expected):
    actual, expected = np.asarray(actual, np.float64), np.asarray(expected, np.float64)
    assert actual.shape == expected.shape
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)
