"""Large operands stay within CUDA's limits on a grid."""

import functools

import jax
import jax.numpy as jnp
import pytest

from pallas_kernels import grid
from pallas_kernels.block_scaled.config import Rule
from pallas_kernels.fp8.config import Config as Fp8Config
from pallas_kernels.weight_only.config import Config
from pallas_kernels.weight_only.layout import Layout

of = jax.ShapeDtypeStruct
TILES = 65_537  # a prime, so no band or group divides it


@pytest.mark.kernel
@pytest.mark.parametrize("name", ["weight only", "fp8 cast", "tall", "wide", "block cast"])
def test_only_the_first_axis_is_long(name):
    from pallas_kernels.block_scaled import cast as block_cast
    from pallas_kernels.fp8 import cast, product
    from pallas_kernels.weight_only import kernel
    from tests.pallas_kernels.synchronization import _launches

    layout, fp8, scalar = Layout("int8"), jnp.float8_e4m3fn, of((), jnp.float32)
    x, long, short = (
        of((128 * TILES, 128), jnp.bfloat16),
        of((128 * TILES, 128), fp8),
        of((128, 128), fp8),
    )
    multiply = functools.partial(product.matmul, config=Fp8Config())
    function, *operands = {
        "weight only": (
            functools.partial(kernel.matmul, layout=layout, config=Config()),
            of((1, 256), jnp.bfloat16),
            of((1, TILES, layout.tile_words), jnp.uint32),
            of((64 * TILES,), jnp.float32),
        ),
        "fp8 cast": (functools.partial(cast.cast_transpose, dtype=fp8), x, scalar),
        "tall": (multiply, long, short, scalar),
        "wide": (multiply, short, long, scalar),
        "block cast": (
            functools.partial(block_cast.cast, rules=(Rule(fp8, 32, "e8m0"),) * 2, counted=0),
            x,
            of((2, 5), jnp.uint32),
        ),
    }[name]
    (launch,) = _launches(jax.make_jaxpr(function)(*operands).jaxpr)
    *others, first = launch.params["meshes"][0].grid  # CUDA's first axis is Pallas's last.
    assert first == TILES and all(size <= 65_535 for size in others)


def test_a_grid_past_the_first_axis_is_refused():
    with pytest.raises(ValueError, match="need 2147483648 blocks"):
        grid.flat(2**16, 2**15)
