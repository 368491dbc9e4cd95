"""Each card's sums are those recorded on it, or else those that mmasim gives."""

import dataclasses
import itertools
from math import inf, nan

import numpy as np
import pytest
from safetensors.numpy import load_file

import numfmt as nf
from numfmt.emulation import accumulators, cards, matmul
from numfmt.formats.registry import native_dtype
from tests.support import assert_same_floats, shared

SLOW_FORM = pytest.param("xla", marks=pytest.mark.thorough)


@pytest.mark.parametrize("implementation", [None, SLOW_FORM])
def test_every_recorded_result(implementation):
    data = load_file(shared("tensor_cores/recorded.safetensors"))
    names = [name for name in data if "/d_" in name]
    assert len(names) >= 22
    for name in names:
        card, inputs, result = name.replace("d_", "").split("/")
        a, b, c = (data[f"{card}/{inputs}/{part}"] for part in "abc")
        dtype = native_dtype(nf.get_format(inputs)) or np.float32
        a, b = (x.view(dtype).astype(np.float32) for x in (a, b))
        options = {"accumulator": card, "result": result, "implementation": implementation}
        found = matmul(a[:, None], b[:, :, None], c[:, None, None], inputs=inputs, **options)
        assert_same_floats(np.ravel(found), data[name])


# The card, inputs and result; the start of a row and of a column; c; and mmasim 2.1.1's answer.
# For a scheme, each entry is the first element of a block and that block's scale.
EDGES = [
    ("H100", "bf16", "fp32", [inf, 1], [1, 1], -5, inf),
    ("H100", "bf16", "fp32", [inf, 1], [0, 1], 0, nan),
    ("H100", "bf16", "fp32", [inf], [1], -inf, nan),
    ("H100", "bf16", "fp32", [2**64], [2**64], 0, inf),
    ("H100", "bf16", "fp32", [2**70, 2**70], [2**70, -(2**70)], 1, 0.0),
    ("H100", "bf16", "fp32", [2**-75], [-(2**-75)], -0.0, 0.0),
    ("H100", "bf16", "fp32", [2**-70, 2**-79], [2**-70, -(2**-79)], 0, 2**-140 - 2**-149),
    ("H100", "bf16", "fp32", [2**-70, 2**-79], [2**-70, -(2**-80)], 0, 2**-140),
    ("B200", "e4m3", "fp16", [448], [448], 0, inf),
    ("B200", "e4m3", "fp16", [1, 2**-9], [1, 2**-9], 2048, 2048),
    ("B200", "e4m3", "fp16", [1, 2**-7], [1, 2**-7], 2048, 2050),
    ("B200", "mxfp8", "fp32", [(1.5, 2**-127)], [(3, 2**-20)], 0, 18 * 2**-149),
    ("B200", "mxfp8", "fp32", [(0, nan)], [(1, 1)], 1, nan),
    ("B200", "nvfp4", "fp32", [(1, 256), (1, 2**-9)], [(1, 256), (1, 2**-9)], -(2**16), 2**-18),
    ("B200", "nvfp4", "fp32", [(1, 256), (0.5, 2**-9)], [(1, 256), (0.5, 2**-9)], -(2**16), 0.0),
    ("MI250", "fp16", "fp32", [2**-15], [1], 2**-130, 0.0),
    ("MI250", "fp16", "fp32", [4096, 1, 1, 1], [4096, 1, 1, 1], 0, 2**24 + 2),
    ("MI300", "bf16", "fp32", [2**70, 2**70], [2**70, -(2**70)], 1, nan),
    ("MI300", "bf16", "fp32", [1], [1], -(2**-40), 1 - 2**-24),
    ("MI300", "bf16", "fp32", [2**-80], [-(2**-80)], 0, 0.0),
    ("MI300", "e5m2fnuz", "fp32", [1], [1], -(2**-40), 1),
    ("MI300", "e5m2fnuz", "fp32", [1, 2**-15], [1, -(2**-15)], 0, 1 - 2**-24),
    ("MI300", "e5m2fnuz", "fp32", [1, 0, 2**-15], [1, 0, -(2**-15)], 0, 1),
]


def edge_operands(inputs, a, b, c):
    def row(start):
        values = np.zeros((1, 64), np.float32)
        if inputs not in ("mxfp8", "nvfp4"):
            values[0, : len(start)] = start
            return values
        scheme = nf.get_scheme(inputs)
        scales = np.ones((1, 64 // scheme.block), np.float32)
        for index, entry in enumerate(start):
            values[0, index * scheme.block], scales[0, index] = entry
        codes = nf.encode(values, scheme.element)
        return nf.QArray.from_codes(codes, nf.encode(scales, scheme.scale_format), scheme)

    return row(a), row(b).T, np.full((1, 1), c, np.float32)


@pytest.mark.parametrize("implementation", [None, SLOW_FORM])
def test_special_values_and_the_ends_of_the_range(implementation):
    for card, inputs, result, a, b, c, expected in EDGES:
        options = {"accumulator": card, "result": result, "implementation": implementation}
        found = matmul(*edge_operands(inputs, a, b, c), inputs=inputs, **options)
        assert_same_floats(found, [[expected]])


def test_a_card_is_a_value():
    hopper = nf.Accumulator.of("h200", ("e4m3", "e5m2"))
    assert dataclasses.replace(hopper, promote=128) == nf.Accumulator(32, 13, promote=128)
    assert nf.Accumulator.of("B200", "mxfp4").method == "blockwise"
    assert nf.Accumulator.of("B200", ("mxfp4", "mxfp8")) == nf.Accumulator(group=32, bits=25)
    assert accumulators.resolved("ada") == "Ada"
    assert accumulators.is_plain("float16") == nf.get_format("fp16")
    assert accumulators.is_plain("H100") is accumulators.is_plain(hopper) is None


def test_the_table_holds_only_what_an_accumulator_takes():
    for instruction in itertools.chain(*cards.CARDS.values()):
        accumulator = nf.Accumulator(**instruction.accumulator)
        for each, result in itertools.product(instruction.inputs, instruction.results):
            given = each.element
            if each.scale is not None:
                given = nf.Scheme(each.element, block=each.block, scale_format=each.scale)
            assert accumulators.why_not(accumulator, given, given, result) is None


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        (("V100", "bf16", "bf16"), "V100 does not multiply bf16. It takes fp16"),
        (("A100", "fp8", "fp8"), "It takes fp16; bf16; tf32"),
        (("H100", "fp16", "bf16"), "does not multiply fp16 by bf16"),
        (("H100", "mxfp8", "mxfp8"), "does not multiply mxfp8"),
        (("B200", "mxfp4", "nvfp4"), "does not multiply mxfp4 by nvfp4"),
        (("MI300", "e4m3", "e4m3"), "any pair of e4m3fnuz, e5m2fnuz"),
        (("H100", "bf16", "bf16", "fp16"), "sums bf16 in fp32, not in fp16"),
        ((nf.Accumulator(8, 20), "fp32", "fp32"), "at most 11 mantissa bits"),
        ((nf.Accumulator(8, 20), "int8", "int8"), "exponents of floats"),
        ((nf.Accumulator(8, 20), "fp16", "fp16", "e4m3"), "IEEE-style"),
        ((nf.Accumulator.of("B200", "nvfp4"), "e4m3", "e4m3"), "takes mxfp4 and nvfp4"),
        (("fp16", nf.get_scheme("int4"), "bf16"), "no zero points"),
    ],
)
def test_why_not(arguments, reason):
    assert reason in accumulators.why_not(*arguments)


@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        ({"group": 0}, "group must be an integer from 1"),
        ({"bits": 13.0}, "bits must be an integer"),
        ({"promote": 100}, "no multiple of group"),
        ({"rounding": "stochastic"}, "a format as the accumulator"),
        ({"method": "pairwise"}, "needs bits=23"),
        ({"method": "two_stage", "underflow": 3}, "takes no underflow"),
        ({"method": "tree"}, "unknown method"),
    ],
)
def test_bad_fields(fields, reason):
    with pytest.raises(ValueError, match=reason):
        nf.Accumulator(**{"group": 32, "bits": 13} | fields)
