import jax
import numpy as np
import pytest
from flax import nnx

import numfmt as nf
from tests.support import normal, relative_error


class Stack(nnx.Module):
    def __init__(self, rngs):
        self.first, self.unused = nnx.Linear(32, 32, rngs=rngs), nnx.Linear(32, 32, rngs=rngs)
        keys = jax.random.split(rngs(), 2)
        self.layers = nnx.vmap(lambda key: nnx.Linear(32, 32, rngs=nnx.Rngs(key)))(keys)

    def __call__(self, x):
        return nnx.scan(lambda x, layer: (layer(x), None))(self.first(x), self.layers)[0]


def test_gptq_reaches_scanned_layers_under_jit():
    model, x = Stack(nnx.Rngs(0)), normal(256, 6) @ normal(6, 32, seed=1)
    with pytest.warns(UserWarning, match="unused: .*plain rounding"):
        call = jax.jit(lambda model, batch: model(batch))
        small = nf.nn.gptq_model(model, "int4", np.split(x, 2), call=call)
    plain = nf.nn.quantize_model(model, "int4")
    assert relative_error(small(x), model(x)) < 0.5 * relative_error(plain(x), model(x))
    assert type(model.first) is nnx.Linear
    with pytest.raises(ValueError, match="at least one batch"):
        nf.nn.gptq_model(model, "int4", [])
