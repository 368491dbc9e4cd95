"""Transformer Engine's recipes, as the migration guide spells them, against NumPy."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import numfmt as nf
from numfmt.training import Cast, FourOverSix, Hadamard
from tests.support import normal, relative_error
from tests.training import reference
from tests.training.reference import E4M3, E5M2
from tests.training.test_dot import step

SIGNS = Hadamard(16, signs=0xD7E8)
SQUARE = nf.get_scheme("nvfp4", block=(16, 16))


def with_ties(rows, columns, seed):
    """bf16 values, among which the order of the arithmetic decides many roundings."""
    values = normal(rows, columns, seed=seed) ** 3 * 2.0 ** np.linspace(-6, 6, rows)[:, None]
    return np.float32(values.astype(jnp.bfloat16))


def case(name, cast, function, **options):
    return pytest.param(cast, functools.partial(function, **options), id=name)


@pytest.mark.parametrize(
    ("cast", "expected"),
    [
        case("current", nf.CurrentScaling().gradients, reference.float32_scales, dtype=E5M2),
        case(
            "current, powers of two",
            nf.CurrentScaling(power_of_two=True).weights,
            reference.float32_scales,
            dtype=E4M3,
            power_of_two=True,
        ),
        case(
            "blocks, powers of two",
            nf.BlockScaling(power_of_two=True).activations,
            reference.float32_scales,
            dtype=E4M3,
            tile=(1, 128),
            power_of_two=True,
        ),
        case(
            "blocks",
            nf.BlockScaling(transformer_engine=True).weights,
            reference.float32_scales,
            dtype=E4M3,
            tile=(128, 128),
        ),
        case("2D mxfp8", nf.MXFP8Scaling(square_weights=True).weights, reference.mxfp8, rows=32),
        case("nvfp4", nf.NVFP4Scaling(transformer_engine=True).activations, reference.nvfp4),
        case(
            "4/6",
            nf.NVFP4Scaling(four_over_six="all").activations,
            reference.nvfp4,
            four_over_six=1,
        ),
        case(
            "4/6 by mse, 2D",
            Cast(SQUARE, four_over_six=FourOverSix("mse")),
            reference.nvfp4,
            rows=16,
            four_over_six=2,
        ),
        case(
            "row scaled",
            Cast("nvfp4", row_scaled=True, transformer_engine=True),
            reference.nvfp4,
            row_scaled=True,
        ),
    ],
)
@pytest.mark.compiler
def test_each_cast_has_its_values(cast, expected):
    recipe, x = nf.Recipe(activations=cast), with_ties(256, 256, 0)
    q, _ = recipe.cast(x, recipe.init())
    # One code that differed would be off by over 3%. The scales may differ in their last place.
    np.testing.assert_allclose(jax.jit(nf.dequantize)(q), expected(x), rtol=3e-7)


@pytest.mark.parametrize(
    ("hadamard", "square_weights"),
    [(SIGNS, True), pytest.param(None, False, marks=pytest.mark.thorough)],
)
def test_a_step_of_nvfp4(hadamard, square_weights):
    recipe = nf.NVFP4Scaling(
        hadamard=hadamard,
        stochastic=False,
        square_weights=square_weights,
        gradient_scale="absmax",
        transformer_engine=True,
    )
    x, w, dy = with_ties(32, 48, 0), with_ties(48, 64, 1), with_ties(32, 64, 2)
    weights = functools.partial(reference.nvfp4, rows=16 if square_weights else 1)

    def by_tokens(each):
        if hadamard is None:
            return reference.nvfp4(each.T)
        return reference.nvfp4(np.float32(reference.rotated(each.T, SIGNS).astype(jnp.bfloat16)))

    expected = (
        reference.nvfp4(x) @ weights(w.T).T,
        reference.nvfp4(dy) @ weights(w).T,
        by_tokens(x) @ by_tokens(dy).T,
    )
    results, _ = step(*(each.astype(jnp.bfloat16) for each in (x, w, dy)), recipe.init_dot())
    for result, wanted in zip(results, expected, strict=True):
        assert relative_error(result, np.float32(wanted).astype(jnp.bfloat16)) < 2e-4
