import chex
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import numfmt as nf
from tests.support import normal, relative_error

RECIPES = {
    "delayed": nf.DelayedScaling(history=4),
    "current": nf.CurrentScaling(),
    "row": nf.CurrentScaling("row"),
    "block": nf.BlockScaling(),
    "mxfp8": nf.MXFP8Scaling(),
    "nvfp4": nf.NVFP4Scaling(),
}


def run(recipe, amaxes):
    """The scale that each step used, and the last state."""
    state, scales = recipe.init("e4m3"), []
    for amax in amaxes:
        q, state = recipe.cast(jnp.float32([0, -amax]), state)
        scales.append(q.scale.item())
        state = recipe.advance(state)
    return scales, state


def over_448(*amaxes):
    return (np.float32(amaxes) / np.float32(448)).tolist()


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, (448, 8, 8, 8, 2)),
        ({"margin": 2}, (448, 32, 32, 32, 8)),
        ({"reduction": "most_recent"}, (448, 8, 2, 1, 1)),
        ({"reduction": jnp.sum}, (448, 8, 10, 11, 4)),
    ],
)
@pytest.mark.compiler
def test_the_scale_comes_from_earlier_steps(options, expected):
    assert run(nf.DelayedScaling(3, **options), [8, 2, 1, 1, 1])[0] == over_448(*expected)


@pytest.mark.parametrize("bad", [np.inf, np.nan])
def test_a_step_that_is_not_finite_is_counted_and_left_out(bad):
    recipe = nf.DelayedScaling(2)
    scales, state = run(recipe, [8, bad, 2, 1, 1])
    assert scales[:1] + scales[2:] == run(recipe, [8, 2, 1, 1])[0] and state.non_finite == 1
    values = nf.dequantize(recipe.cast(jnp.float32([bad, 1]), state)[0])
    np.testing.assert_array_equal(values, [np.nan, 1])


def test_a_window_of_zeros_keeps_the_scale():
    assert run(nf.DelayedScaling(2), [0, 8, 0, 0, 0, 0])[0] == over_448(448, 448, 8, 8, 8, 8)


@pytest.mark.parametrize("amax", [1e-37, 3e38])
def test_extreme_amaxes_give_usable_scales(amax):
    recipe = nf.DelayedScaling(1, margin=1)
    q, _ = recipe.cast(jnp.float32([0, amax]), run(recipe, [amax])[1])
    np.testing.assert_allclose(nf.dequantize(q), [0, amax], rtol=2**-4)


class CastTest(chex.TestCase):
    @chex.variants(with_jit=True, without_jit=True)
    def test_two_casts_in_a_step_make_one_entry(self):
        recipe = nf.DelayedScaling(3)
        state = recipe.init()
        for amax in 8.0, 2.0:
            q, state = self.variant(recipe.cast)(amax, state)
            assert q.shape == () and q.scale == 1
        state = self.variant(recipe.advance)(state)
        assert state.history.tolist() == [8, 0, 0]
        chex.assert_trees_all_equal(recipe.advance(state), state)


@given(st.floats(2**-60, 2**60, width=32), st.integers(0, 3), st.sampled_from(["e4m3", "e5m2"]))
@pytest.mark.compiler
def test_codes_follow_transformer_engines_formula(amax, margin, element):
    recipe, fmt = nf.DelayedScaling(2, margin), nf.get_format(element)
    state = recipe.advance(recipe.cast(np.float32([amax]), recipe.init(element))[1])
    x = normal(64, 64) * np.float32(amax)
    scaled = x * (np.float32(fmt.max) / np.float32(amax) / np.float32(2**margin))
    dtype = ml_dtypes.float8_e4m3fn if element == "e4m3" else ml_dtypes.float8_e5m2
    expected = scaled.clip(-fmt.max, fmt.max).astype(dtype).view(np.uint8)
    np.testing.assert_array_equal(recipe.cast(x, state)[0].codes, expected)


def test_the_state_reports_saturation_and_underflow():
    recipe = nf.DelayedScaling()
    _, state = recipe.cast(jnp.float32([450, 500, -1e9, 2**-10, 2**-9, 0, 0, 1]), recipe.init())
    for each in state, recipe.advance(state):
        assert (each.saturation, each.underflow, each.latest_amax) == (2 / 8, 1 / 8, 1e9)


@pytest.mark.parametrize("name", list(RECIPES)[1:])
def test_other_recipes_need_no_history(name):
    x = normal(5, 200) * 1e-20
    q, state = RECIPES[name].cast(x, RECIPES[name].init())
    assert relative_error(nf.dequantize(q), x) < (0.11 if name == "nvfp4" else 0.03)
    assert state.latest_amax == abs(x).max()


def test_recipes_are_values():
    assert {nf.DelayedScaling(8, forward="E4M3"), nf.DelayedScaling(8)} == {nf.DelayedScaling(8)}
    assert nf.BlockScaling() != nf.MXFP8Scaling()
    assert nf.CurrentScaling().init_dot().grad.element.name == "e5m2"


@pytest.mark.parametrize(
    ("mistake", "cause"),
    [
        (lambda: nf.DelayedScaling(0), "history"),
        (lambda: nf.DelayedScaling(reduction="mean"), "reduction"),
        (lambda: nf.DelayedScaling().init("uint8"), "both signs"),
        (lambda: nf.CurrentScaling("column"), "per must"),
        (lambda: nf.DelayedScaling(2).cast(1.0, nf.DelayedScaling(3).init()), "keeps 3 amaxes"),
        (lambda: nf.training.advance({"w": jnp.ones(2)}), "no scaling state"),
    ],
)
def test_mistakes_are_named(mistake, cause):
    with pytest.raises(ValueError, match=cause):
        mistake()
