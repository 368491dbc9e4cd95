import jax.numpy as jnp
import pytest

from tests.support import normal

LAYOUTS = pytest.mark.parametrize("layout", ["fixed", "tiered"])


def weights(*shape, seed=0):
    """Gaussian, with exceptions of both kinds: far exponents, and runs too long for their bits."""
    w = 0.02 * normal(*shape, seed=seed)
    w.flat[::97] *= 2.0**-30
    w.flat[5::211] = 1e3
    w.flat[16:48] *= 2.0**-9
    w.flat[50:53] = 0, -0.0, 0
    return w.astype(jnp.bfloat16)
