"""The native product of two quantized matrices, against float64 of values that NumPy decodes."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import numfmt as nf
from numfmt.formats import IntFormat
from numfmt.formats.registry import native_dtype
from numfmt.ops import scaled_native
from numfmt.quant.blocks import block_shape, scale_shape

pytestmark = pytest.mark.usefixtures("native")
product = jax.jit(scaled_native.product)

SCHEMES = {
    "e5m2": nf.Scheme("e5m2", block="tensor"),
    "1x128": nf.Scheme("e4m3", block=128),
    "nvfp4 tiles": nf.get_scheme("nvfp4", block=(16, 16)),
    "mxfp8 tiles": nf.get_scheme("mxfp8", block=(32, 32)),
    "int4 by 48": nf.Scheme("int4", block=48, scale_format="bf16"),
    "e2m1": nf.Scheme("e2m1"),
    "fnuz": nf.Scheme("e4m3fnuz"),
    "unscaled": nf.Scheme("e3m4", scale_format=None),
}
# Between them, these take every dot, decoder and place for the scales.
MAIN_PAIRS = [
    ("int8", "int8"),
    ("e5m2", "fp8-tensor"),
    ("1x128", "fp8-block"),
    ("mxfp8", "mxfp4"),
    ("nvfp4", "nvfp4 tiles"),
]
OTHER_PAIRS = [
    ("mxfp4", "mxfp4"),
    ("mxfp6", "mxfp8 tiles"),
    ("int8", "mxfp4"),
    ("int4 by 48", "q8_0"),
    ("int5", "int3"),
    ("fnuz", "nvfp4"),
    ("unscaled", "int8"),
]


def operand(name, rows, depth, seed=0, size=1.0, code=None, scale=None):
    """Make a `[rows, depth]` matrix of any finite codes, and its values.

    `code` and `scale` may each edit that array in place.
    """
    scheme = SCHEMES.get(name) or nf.get_scheme(name)
    element, random = scheme.element, np.random.default_rng(seed)
    every_code = np.arange(2**element.bits, dtype=np.uint8)
    if isinstance(element, IntFormat):
        table = (every_code.astype(int) - element.min) % len(every_code) + element.min
    else:
        table = every_code.view(native_dtype(element)).astype(np.float64)
    codes = random.choice(every_code[np.isfinite(table)], (rows, depth))
    if code:
        code(codes)
    values, scales, tensor_scale = table[codes], None, None
    if scheme.scale_format is not None:
        scales = 2 ** random.uniform(-3, 3, scale_shape(scheme.block, codes.shape))
        if scheme.two_level:
            tensor_scale = np.float32(0.37 * size)
            values = values * np.float64(tensor_scale)
        else:
            scales *= size
        if scale:
            scale(scales)
        scales = scales.astype(native_dtype(scheme.scale_format))
        spread = np.kron(scales.astype(np.float64), np.ones(block_shape(scheme.block, codes.shape)))
        values = values * spread[:rows, :depth]
    return wrap(codes, scales, scheme, tensor_scale), values


wrap = jax.jit(
    lambda codes, scales, scheme, tensor_scale: nf.QArray.from_codes(
        codes, scales, scheme, tensor_scale=tensor_scale
    ),
    static_argnums=2,
)


def assert_close(found, a, b, tolerance=1e-6):
    """Each result is within a few roundings of float32, and NaN where float64 gives NaN."""
    flushed = 2.0**-123  # A partial sum may pass through the subnormals.
    with np.errstate(invalid="ignore"):
        expected, bound = a @ b.T, tolerance * np.abs(a) @ np.abs(b).T + flushed
    finite = np.isfinite(expected)
    assert found.dtype == jnp.float32
    np.testing.assert_array_equal(np.asarray(found)[~finite], expected[~finite])
    assert (np.abs(np.asarray(found)[finite] - expected[finite]) <= bound[finite]).all()


def check_pair(pair, shape=(29, 1101, 37), left=(), right=(), tolerance=1e-6):
    rows, depth, columns = shape
    a, a_values = operand(pair[0], rows, depth, **dict(left))
    b, b_values = operand(pair[1], columns, depth, seed=1, **dict(right))
    assert_close(product(a, b.T), a_values, b_values, tolerance)


def setting(index, value):
    return lambda array: array.__setitem__(index, value)


def run_small():
    """Check what differs between instruction sets, for test_instruction_sets.py."""
    for pair in MAIN_PAIRS:
        check_pair(pair)
    test_extreme_integers_do_not_overflow(("int8", "int8"), (0x80, 0x7F))
    test_extreme_integers_do_not_overflow(("e2m1", "e2m1"), (7, 15))
    test_scales_whose_product_leaves_float32(("1x128", "fp8-block"))


@pytest.mark.parametrize("pair", MAIN_PAIRS + OTHER_PAIRS, ids=" by ".join)
def test_any_codes_match_float64(pair):
    check_pair(pair)


@pytest.mark.parametrize("shape", [(1, 1, 1), (1070, 300, 1100)], ids=str)
@pytest.mark.parametrize("pair", [MAIN_PAIRS[0], MAIN_PAIRS[3]], ids=" by ".join)
def test_one_value_and_many_tasks(pair, shape):
    check_pair(pair, shape)


@pytest.mark.thorough
@pytest.mark.parametrize("depth", [3, 16, 63, 64, 257, 1024, 2049])
@pytest.mark.parametrize("pair", MAIN_PAIRS + OTHER_PAIRS, ids=" by ".join)
def test_depths_around_each_boundary(pair, depth):
    check_pair(pair, (13, depth, 33))


@pytest.mark.parametrize(
    ("pair", "codes"),
    [
        (("int8", "int8"), (0x80, 0x80)),
        (("int8", "int8"), (0x7F, 0x80)),
        (("int8", "mxfp4"), (0x7F, 7)),
        (("int8", "mxfp4"), (0x80, 7)),
        (("e2m1", "e2m1"), (7, 15)),
        (("int5", "int3"), (16, 4)),
    ],
)
def test_extreme_integers_do_not_overflow(pair, codes):
    left, right = ({"code": setting(..., code)} for code in codes)
    check_pair(pair, left=left, right=right, tolerance=2e-5)  # Equal terms all round one way.


@pytest.mark.parametrize("pair", MAIN_PAIRS, ids=" by ".join)
def test_extreme_scales_that_cancel(pair):
    check_pair(pair, left={"size": 1e-30}, right={"size": 1e30})
    check_pair(pair, left={"size": 1e30}, right={"size": 1e-30})


@pytest.mark.parametrize("pair", MAIN_PAIRS[:4], ids=" by ".join)
def test_scales_whose_product_leaves_float32(pair):
    def large(codes):  # so that no product of two values is subnormal
        codes[...] = codes & 0x8B | 0x70 if codes.max() > 15 else codes | 4

    left = {"size": 3e-20, "code": large}
    right = {"size": 1e-19 if pair[1] == "mxfp4" else 3e-20, "code": large}
    check_pair(pair, left=left, right=right)
    # The large values of each operand meet only zeros.
    left, right = ({"size": 1e25, "code": setting(np.s_[:, i::2], 0)} for i in range(2))
    check_pair(pair, left=left, right=right)


def test_the_least_e8m0_scale_is_not_zero():
    left = {"scale": setting(..., 2.0**-127), "code": setting(..., 0x7E)}
    check_pair(("mxfp8", "mxfp4"), left=left, right={"size": 1e30})


@pytest.mark.parametrize("pair", MAIN_PAIRS, ids=" by ".join)
def test_a_nan_scale_reaches_its_outputs(pair):
    check_pair(pair, left={"scale": setting((-1, -1), np.nan)})
    check_pair(pair, right={"scale": setting((0, 0), np.nan)})


@pytest.mark.parametrize(
    ("pair", "code"),
    [
        (("e5m2", "fp8-tensor"), 0x7D),
        (("e5m2", "fp8-tensor"), 0xFC),  # minus infinity
        (("1x128", "fp8-block"), 0xFF),
        (("mxfp8", "mxfp4"), 0x7F),
        (("fnuz", "nvfp4"), 0x80),
    ],
)
def test_a_special_code_reaches_its_row(pair, code):
    check_pair(pair, left={"code": setting((3, 700), code)})


def test_a_tensor_scale_for_each_row():
    factors = np.float32(2 ** np.random.default_rng(2).uniform(-9, 9, (29, 1)))
    q, values = operand("nvfp4", 29, 1101)
    q = dataclasses.replace(q, tensor_scale=q.tensor_scale * factors[:, 0])
    assert_close(product(q, q.T), values * factors, values * factors)


def test_a_result_does_not_depend_on_how_the_work_is_split():
    a, b = operand("mxfp8", 130, 256)[0], operand("mxfp4", 600, 256, seed=1)[0]
    np.testing.assert_array_equal(product(a, b.T)[5:7, 590:], product(a[5:7], b[590:].T))


@pytest.mark.parametrize("axes", [(0, None), (None, 0), (0, 0)], ids=str)
def test_vmap(axes):
    sides = [[operand("nvfp4", 5, 40, seed=2 * i + j) for j in range(2)] for i in range(2)]
    a, b = (
        side[0][0] if axis is None else jax.tree.map(lambda *x: np.stack(x), *(q for q, _ in side))
        for side, axis in zip(sides, axes, strict=True)
    )
    found = jax.jit(jax.vmap(lambda a, b: scaled_native.product(a, b.T), axes))(a, b)
    for i in range(2):
        values = (side[0 if axis is None else i][1] for side, axis in zip(sides, axes, strict=True))
        assert_close(found[i], *values)


def test_shard_map():
    mesh = jax.sharding.Mesh(jax.devices()[:2], ("rows",))
    (a, left), (b, right) = operand("int8", 6, 40), operand("int8", 5, 40, seed=1)
    run = jax.shard_map(
        scaled_native.product, mesh=mesh, in_specs=(P("rows"), P()), out_specs=P("rows")
    )
    assert_close(jax.jit(run)(a, b.T), left, right)


@pytest.mark.parametrize(
    ("scheme", "reason"),
    [
        (nf.get_scheme("bf16"), "at most 8 bits"),
        (nf.get_scheme("nf4"), "not a signed float or integer"),
        (nf.Scheme("int8", symmetric=False), "zero points"),
        (nf.Scheme("e4m3", block=(16, 8)), "no multiple of 16"),
    ],
)
def test_other_schemes_are_declined(scheme, reason):
    assert reason in scaled_native.why_not(nf.get_scheme("int8"), scheme)


def test_operands_that_do_not_fit_are_refused():
    square, other = operand("int8", 16, 16)[0], operand("int8", 16, 17)[0]
    with pytest.raises(ValueError, match="along the summed axis"):
        scaled_native.product(square, square)
    with pytest.raises(ValueError, match=r"not \(16, 16\) by \(17, 16\)"):
        scaled_native.product(square, other.T)
