"""Models as people write them. Each function gives `apply`, its parameters and an input."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx
from jax import lax

import numfmt as nf
from tests.support import normal


def seeded(shapes):
    leaves, structure = jax.tree.flatten(shapes)
    return structure.unflatten(
        jnp.asarray(0.2 * normal(*a.shape, seed=i)) if hasattr(a, "shape") else a
        for i, a in enumerate(leaves)
    )


def tree(**shapes):
    return seeded({name: np.zeros(shape) for name, shape in shapes.items()})


def nnx_attention():
    class Model(nnx.Module):
        def __init__(self, rngs):
            self.embed = nnx.Embed(50, 32, rngs=rngs)
            self.conv = nnx.Conv(32, 32, 3, padding="CAUSAL", rngs=rngs)
            self.attention = nnx.MultiHeadAttention(4, 32, decode=False, rngs=rngs)

        def __call__(self, tokens):
            return self.embed.attend(self.attention(self.conv(self.embed(tokens))))

    model = seeded(nnx.eval_shape(lambda: Model(nnx.Rngs(0))))
    return lambda model, x: model(x), model, np.arange(48).reshape(8, 6)


def linen_attention():
    class Model(linen.Module):
        @linen.compact
        def __call__(self, x):
            x = linen.Conv(32, (3, 2), (2, 1), kernel_dilation=(1, 2), feature_group_count=2)(x)
            x = linen.ConvTranspose(32, (2, 2), (2, 2))(x)
            return linen.MultiHeadDotProductAttention(2)(x.reshape(len(x), -1, 32))

    x = normal(8, 4, 3, 8)
    return Model().apply, seeded(jax.eval_shape(Model().init, jax.random.key(0), x)), x


def equinox_network():
    eqx = pytest.importorskip("equinox")
    key = jax.random.key(0)
    model = eqx.filter_eval_shape(
        lambda: [eqx.nn.Conv2d(4, 8, 3, key=key), eqx.nn.MLP(32, 8, 32, 1, key=key)]
    )
    return (
        lambda m, x: jax.vmap(lambda x: m[1](m[0](x).ravel()))(x),
        seeded(model),
        normal(8, 4, 4, 4),
    )


def scanned_stack():
    def apply(params, x):
        @jax.checkpoint
        def layer(x, w):
            return x + jnp.tanh(x @ w["up"]) @ w["down"].T @ params["shared"], None

        return lax.scan(layer, x, params["layers"])[0]

    return (
        apply,
        {"layers": tree(up=(3, 32, 48), down=(3, 32, 48))} | tree(shared=(32, 32)),
        normal(8, 32),
    )


def experts(how, params, x):
    chosen = jnp.argmax(x @ params["router"] - jnp.array([0, 0, 0, 1e9]), 1)  # never the last
    if how == "gathered":
        return jnp.einsum("td,tdf->tf", x, params["experts"][chosen])
    if how == "dense":
        return jnp.einsum("td,edf->tef", x, params["experts"])[jnp.arange(len(x)), chosen]
    order = jnp.argsort(chosen)
    y = lax.ragged_dot(x[order], params["experts"], jnp.bincount(chosen, length=4))
    return y[jnp.argsort(order)]


def mixture(how):
    return (
        functools.partial(experts, how),
        tree(router=(32, 4), experts=(4, 32, 16)),
        normal(24, 32),
    )


@jax.custom_vjp
def doubled_gradient(x, w):
    return x @ w


doubled_gradient.defvjp(lambda x, w: (x @ w, (x, w)), lambda s, g: (2 * g @ s[1].T, 2 * s[0].T @ g))


def control_flow():
    def apply(params, x):
        x = lax.fori_loop(0, 2, lambda i, x: jnp.tanh(x @ params["loop"][i]), x)
        x = lax.cond(x.sum() < 1e9, lambda x: x @ params["stack"][0], jnp.sin, x)
        a, b = (x @ half for half in jnp.split(params["fused"].astype(x.dtype), 2, 1))
        return doubled_gradient(jax.jit(jnp.matmul)(a * b, params["stack"][1]), params["rule"])

    return (
        apply,
        tree(loop=(2, 32, 32), stack=(2, 32, 32), fused=(32, 64), rule=(32, 8)),
        normal(8, 32),
    )


MODELS = {
    each.__name__: each
    for each in (nnx_attention, linen_attention, equinox_network, scanned_stack, control_flow)
} | {f"{how}_experts": functools.partial(mixture, how) for how in ("ragged", "gathered", "dense")}


def jitted(function, params, *args):
    """Equinox keeps functions among its leaves."""
    leaves, structure = jax.tree.flatten(params)
    arrays = {i: leaf for i, leaf in enumerate(leaves) if hasattr(leaf, "shape")}

    def run(arrays, *args):
        return function(structure.unflatten(map(arrays.get, range(len(leaves)), leaves)), *args)

    return jax.jit(run)(arrays, *args)


def decoded(params):
    def is_packed(leaf):
        return isinstance(leaf, nf.QArray)

    return jax.tree.map(
        lambda a: jnp.asarray(np.float32(a)) if is_packed(a) else a, params, is_leaf=is_packed
    )
