"""Run by test_devices.py, on 8 virtual devices."""

import warnings

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import AxisType

import numfmt as nf
from tests.support import normal, relative_error
from tests.tracing import models


def main():
    warnings.simplefilter("error", UserWarning)
    P = jax.P
    mesh = jax.make_mesh((2, 4), ("data", "model"), (AxisType.Auto,) * 2)
    specs = {"up": P(None, "model"), "down": P("model")}
    params, x = models.tree(up=(32, 64), down=(64, 32)), normal(8, 32)

    def plain(params, x):
        return jnp.tanh(x @ params["up"]) @ params["down"]

    def parallel(params, x):
        def each(params, x):
            return lax.psum(plain(params, x), "model")

        return jax.shard_map(each, mesh=mesh, in_specs=(specs, P("data")), out_specs=P("data"))(
            params, x
        )

    def step(apply, params, x):
        low = nf.training.transform(
            lambda p, x: jnp.square(apply(p, x)).mean(), nf.CurrentScaling()
        )
        return jax.jit(nf.training.value_and_grad(low))(params, low.init(params, x), x)

    def placed(mesh):
        shardings = jax.tree.map(lambda spec: jax.NamedSharding(mesh, spec), (specs, P("data")))
        return jax.device_put((params, x), shardings)

    small = nf.quantize_tree(params, "nvfp4", like=(parallel, x))
    expected, (_, grads, state) = plain(models.decoded(small), x), step(plain, params, x)
    for apply in plain, parallel:
        rows = placed(mesh)[1]
        assert relative_error(jax.jit(nf.transform(apply))(small, rows), expected) < 1e-3
        _, found, seen = step(apply, *placed(mesh))
        assert relative_error(found["up"], grads["up"]) < 0.02
        assert seen["up"].rhs.latest_amax == state["up"].rhs.latest_amax
    assert "all-gather" not in jax.jit(nf.transform(parallel)).lower(small, x).compile().as_text()

    with jax.set_mesh(explicit := jax.make_mesh((8,), ("data",), (AxisType.Explicit,))):
        rows = jax.device_put(x, jax.NamedSharding(explicit, P("data")))
        y = jax.jit(nf.transform(plain))(small, rows)
        assert relative_error(y, expected) < 1e-3 and y.sharding.spec[0] == "data"
        assert relative_error(step(plain, params, rows)[1]["up"], grads["up"]) < 0.02

    by_rows = jax.shard_map(plain, mesh=mesh, in_specs=(P(), P("data")), out_specs=P("data"))
    ours, theirs = (
        nf.ptq.calibrate(
            f, params, [x], "int8", loss=lambda y, _: y.sum(), where=lambda n: n == "up"
        )
        for f in (by_rows, plain)
    )
    assert np.mean(np.asarray(ours["up"]) == np.asarray(theirs["up"])) > 0.95
    ours, theirs = (nf.profile(f, "fp8", params, x, gradients=True)[0] for f in (by_rows, plain))
    np.testing.assert_allclose(
        [ours.error, ours.gradient_error], [theirs.error, theirs.gradient_error], 1e-3
    )


if __name__ == "__main__":
    main()
