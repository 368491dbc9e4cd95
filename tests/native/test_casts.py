"""The native passes of a training cast give the bits of the XLA ones."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import numfmt as nf
from numfmt.native import library
from numfmt.testing import assert_bit_identical
from numfmt.training import native_passes, passes
from numfmt.training.passes import Copy
from tests.native.test_kernels import hostile
from tests.native.test_operands import calls_made_by
from tests.support import normal

pytestmark = pytest.mark.usefixtures("native")
E4M3, E2M1, INT8 = map(nf.get_format, ("e4m3", "e2m1", "int8"))
SIGNS = 0x9E37_79B9_7F4A_7C15_F39C_C060_5CED_D7E8
SEEDS = np.array([[0xF234_5678, 99], [7, 0x8765_4321]], np.uint32)
ORIGIN = np.array([2**20, 384, 2**21 + 3, 5001], np.uint32)  # whose counters wrap
# Between them: each type of matrix and of element, both roundings, and short and long transforms.
CASES = {
    "float32": (
        Copy(1, E4M3, 0, "nearest_even", False, marks_infinity=True),
        Copy(0, INT8, 256, "stochastic", True, 32, SIGNS),
    ),
    "bfloat16": (
        Copy(0, E2M1, 16, "nearest_even", True, 16, SIGNS, rounds_rotation=True),
        Copy(1, E2M1, 32, "stochastic", False),
    ),
    "float16": (Copy(1, nf.get_format("int3"), 64, "nearest_even", True, 8, SIGNS, True),),
}


def matrix(shape, dtype):
    """Ordinary values, with rows of hostile ones in a corner."""
    x = normal(*shape) * np.float32(3)
    corner = hostile(70)[: shape[0], : shape[1]]
    x[: len(corner), : corner.shape[1]] = corner
    with np.errstate(invalid="ignore", over="ignore"):
        return x.astype(jnp.dtype(dtype))


def factors_for(x, copy):
    """Factors under which some values saturate and some flush, with a few that are unusable."""
    length = -(-x.shape[copy.axis] // copy.points) * copy.points
    shape = x.shape[1 - copy.axis], -(-length // (copy.block or length))
    factors = np.exp2(3 * normal(*shape, seed=1))
    factors[::2] = np.exp2(np.round(np.log2(factors[::2])))  # which leaves ties as they are
    factors.flat[3::37] = np.resize([np.nan, 0, np.inf, 1e-40], factors.flat[3::37].size)
    return factors


def both_passes(form, copies, x, factors, origin=ORIGIN):
    return form.maxima(x, copies), form.encoded(x, copies, factors, SEEDS[: len(copies)], origin)


def run(form, copies, *operands):
    return jax.jit(functools.partial(both_passes, form, copies))(*operands)


@functools.cache
def in_xla(dtype):
    x = matrix((131, 277), dtype)
    operands = x, [factors_for(x, copy) for copy in CASES[dtype]]
    return operands, run(passes, CASES[dtype], *operands)


def run_all():
    """A small run, for another build of the kernels."""
    for dtype in CASES:
        test_both_passes_give_the_bits_of_xla(dtype)


@pytest.mark.parametrize("dtype", CASES)
def test_both_passes_give_the_bits_of_xla(dtype):
    operands, expected = in_xla(dtype)
    assert_bit_identical(run(native_passes, CASES[dtype], *operands), expected)


@pytest.mark.thorough
@pytest.mark.parametrize("seed", range(40))
def test_random_copies_give_the_bits_of_xla(seed):
    rng = np.random.default_rng(seed)

    def one_of(*choices):
        return choices[rng.integers(len(choices))]

    def copy_along(axis):
        name = one_of("e4m3", "e5m2", "e2m1", "e3m2", "float8_e4m3fnuz", "int8", "int4", "int2")
        return Copy(
            axis,
            nf.get_format(name),
            block=one_of(0, 16, 32, 64, 128, 384),
            rounding=one_of("nearest_even", "stochastic"),
            divides=one_of(False, True),
            points=one_of(1, 1, 1, 2, 4, 8, 16, 32, 64, 128),
            signs=one_of(0, SIGNS),
            rounds_rotation=one_of(False, True),
            marks_infinity=one_of(False, True),
        )

    copies = tuple(map(copy_along, one_of([0], [1], [0, 1], [1, 0], [0, 1])))
    x = matrix([one_of(1, 17, 128, 203, 512, 650) for _ in range(2)], one_of(*CASES))
    factors = [
        factors_for(x, copy)[: one_of(1, None, None), : one_of(1, None, None)] for copy in copies
    ]
    operands = x, factors, one_of(None, ORIGIN)
    assert_bit_identical(run(native_passes, copies, *operands), run(passes, copies, *operands))


@pytest.mark.thorough
def test_a_matrix_wider_than_a_task_gives_the_bits_of_xla():
    copies = CASES["bfloat16"]
    x = matrix((150, 4400), "bfloat16")
    operands = x, [factors_for(x, copy) for copy in copies]
    assert_bit_identical(run(native_passes, copies, *operands), run(passes, copies, *operands))


def test_each_matrix_of_a_stack_and_each_shard_is_cast_alone():
    copies = CASES["bfloat16"]
    stack = normal(2, 32, 48)
    alone = functools.partial(both_passes, native_passes, copies, factors=[0.5, 2.0])
    expected = jax.tree.map(lambda *each: np.stack(each), *map(jax.jit(alone), stack))
    assert_bit_identical(jax.jit(jax.vmap(alone))(stack), expected)
    mesh = jax.make_mesh((1,), ("data",), (jax.sharding.AxisType.Auto,))
    by_shard = jax.shard_map(
        jax.vmap(alone), mesh=mesh, in_specs=jax.P("data"), out_specs=jax.P("data")
    )
    assert_bit_identical(jax.jit(by_shard)(stack), expected)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"rounding": "up"}, "nearest even"),
        ({"element": nf.get_format("bf16")}, "do not encode bf16"),
        ({"block": 48}, "blocks of"),
        ({"points": 256}, "Hadamard"),
    ],
)
def test_other_copies_are_refused(change, reason):
    copies = (CASES["float32"][0]._replace(**change),)
    assert reason in native_passes.why_not(copies)
    with pytest.raises(ValueError, match=reason):
        native_passes.maxima(jnp.ones((4, 4)), copies)


def test_operands_of_the_wrong_size_are_refused(monkeypatch):
    copies = CASES["bfloat16"]
    x = normal(128, 128)
    factors = [factors_for(x, copy) for copy in copies]
    made = calls_made_by(lambda: run(native_passes, copies, x, factors), monkeypatch)
    assert len(made) == 2
    for kernel, results, operands, settings in made:
        for index, operand in enumerate(operands):
            changed = [*operands[:index], operand[:, :3], *operands[index + 1 :]]
            with pytest.raises(Exception, match="wrong type or size for"):
                jax.block_until_ready(library.call(kernel, results, changed, settings))
