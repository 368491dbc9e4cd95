"""The kernel for accumulators gives the bits of their JAX form, special values included."""

import functools

import numpy as np
import pytest

import numfmt as nf
from numfmt.emulation import matmul
from numfmt.emulation.inputs import format_or_scheme, input_of
from tests.emulation import samples

pytestmark = pytest.mark.usefixtures("native")
# No length is a whole number of tiles, vectors or groups.
SHAPE = 5, 70, 19
# There is one for each of the kernel's summations.
SMALL = [
    ("bf16", {"accumulator": nf.Accumulator(group=32, bits=25, promote=64)}),
    ("mxfp4", {"accumulator": "B200"}),
    ("bf16", {"accumulator": "A100"}),
    ("bf16", {"accumulator": "MI250"}),
    ("bf16", {"accumulator": "MI300"}),
    ("bf16", {"accumulator": nf.Accumulator.of("MI300", "e5m2fnuz")}),
    ("bf16", {"accumulator": "bf16", "rounding": "down"}),
]
ROUNDINGS = "nearest_even", "nearest_away", "toward_zero", "up", "down"
MORE = [
    ("fp16", {"accumulator": "V100"}),
    ("tf32", {"accumulator": "MI300"}),
    ("e5m2", {"accumulator": "H100"}),
    ("e5m2", {"accumulator": "H100", "result": "fp16"}),
    ("nvfp4", {"accumulator": "B200"}),
    ("nvfp4", {"accumulator": nf.Accumulator(group=256, bits=35)}),
    ("nvfp4", {"accumulator": nf.Accumulator(group=64, bits=25)}),
    ("mxfp8", {"accumulator": nf.Accumulator(group=256, bits=30, method="two_stage")}),
    ("mxfp8", {"accumulator": nf.Accumulator(group=7, bits=30, underflow=200), "result": "bf16"}),
    ("mxfp8", {"accumulator": "fp32"}),
    ("tf32", {"accumulator": nf.Accumulator(group=256, bits=27)}),
    ("tf32", {"accumulator": nf.Accumulator(group=16, bits=24, method="two_stage")}),
    ("tf32", {"accumulator": nf.Accumulator(group=3, bits=1, underflow=0)}),
    ("tf32", {"accumulator": nf.Accumulator(group=16, bits=23, promote=32, method="pairwise")}),
    ("tf32", {"accumulator": nf.Accumulator(group=1, bits=23, method="pairwise")}),
    *(
        ("fp16", {"accumulator": nf.Accumulator(6, 7, mode, method=method), "result": "fp16"})
        for mode in ROUNDINGS
        for method in ("fused", "interleaved")
    ),
    *(
        ("fp32", {"accumulator": name, "rounding": mode})
        for mode in ROUNDINGS
        for name in ("fp32", "fp16", "e4m3", "e2m3")
    ),
]


def product(inputs, options, implementation, shape):
    given = input_of(format_or_scheme(inputs))
    operands = samples.problem(given, given, shape, options.get("result", "fp32"))
    found = matmul(*operands, inputs=given.element, implementation=implementation, **options)
    return np.asarray(found).view(np.uint32)


@functools.cache
def expected(index, shape):
    """Each build of the kernel is checked against these, so they are computed once."""
    return product(*[*SMALL, *MORE][index], "xla", shape)


def check(index, shape=SHAPE):
    found = product(*[*SMALL, *MORE][index], "native", shape)
    np.testing.assert_array_equal(found, expected(index, shape))


def run_small():
    for index in range(len(SMALL)):
        check(index)


def test_each_summation():
    run_small()


@pytest.mark.thorough
@pytest.mark.parametrize("index", range(len(SMALL), len(SMALL) + len(MORE)))
def test_other_accumulators(index):
    check(index, (9, 300, 33) if index < len(SMALL) + 13 else SHAPE)


@pytest.mark.thorough
@pytest.mark.parametrize("shape", [(600, 33, 40), (40, 33, 2)])
def test_many_rows(shape):
    check(0, shape)
