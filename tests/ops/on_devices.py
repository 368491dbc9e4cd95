"""Sharded weights on four virtual devices. `test_sharding.py` runs this."""

import itertools
import sys

import jax
import jax.numpy as jnp
import numpy as np
from jax import P
from jax.sharding import AxisType

import numfmt as nf
from numfmt.native import library
from numfmt.ops import xla
from tests.collectives import moved, moved_bits
from tests.support import normal, relative_error

# How the activations `[rows, K]` and the weight `[N, K]` lie, and whether the weight must move.
SPLITS = {
    "data": (P(("a", "b")), P(), False),
    "column": (P(), P(("a", "b")), False),
    "row": (P(None, ("a", "b")), P(None, ("a", "b")), False),
    "fsdp by outputs": (P(("b", "a")), P(("b", "a")), True),
    "fsdp by inputs": (P(("a", "b")), P(None, ("a", "b")), True),
    "fsdp and column": (P("a"), P("b", "a"), True),
    "fsdp and row": (P("a", "b"), P("a", "b"), True),
}
KINDS = AxisType.Auto, AxisType.Explicit


def mesh_of(kind):
    return jax.make_mesh((2, 2), ("a", "b"), (kind, kind))


def has_kernel(text, name="matmul"):
    return f"numfmt_{name}" in text


def check(kind, split, scheme, rows, implementation=None, prepared=True, activations=None):
    """Multiply under a mesh, or if `kind` is None, with nothing but `in_shardings`."""
    x_spec, w_spec, gathers = SPLITS[split]
    w, x = np.array(normal(128, 512)), normal(rows, 512, seed=1)
    w[5, 300] = np.nan
    dense = np.float64(nf.dequantize(nf.quantize(w, scheme))).T
    expected = (x if activations is None else nf.fake_quantize(x, activations)) @ dense
    mesh = mesh_of(kind or AxisType.Auto)

    def product(x, w):
        x = x if activations is None else nf.quantize(x, activations)
        return nf.matmul(x, w, implementation)

    with jax.set_mesh(kind and mesh):
        x, w = jax.device_put([x, w], [jax.NamedSharding(mesh, s) for s in (x_spec, w_spec)])
        w = nf.quantize(w, scheme).T
        w = nf.prepare(w, implementation) if prepared else w
        shardings = jax.tree.map(lambda leaf: leaf.sharding, (x, w))
        shapes = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype), (x, w))
        jitted = jax.jit(product) if kind else jax.jit(product, in_shardings=shardings)
        compiled = jitted.lower(*((x, w) if kind else shapes)).compile()
        y = np.asarray(compiled(x, w))
    finite = ~np.isnan(expected)
    np.testing.assert_array_equal(~np.isnan(y), finite)
    assert relative_error(y[finite], np.asarray(expected)[finite]) < 1e-4
    text = compiled.as_text()
    assert has_kernel(text) == (implementation is None and library.why_not() is None)
    assert moved_bits(text) <= gathers * 8.2 * w.nbytes, moved(text)
    if w_spec != P():
        assert sum(leaf.addressable_data(0).nbytes for leaf in jax.tree.leaves(w)) < 0.28 * w.nbytes
    print("agrees:", kind, split, scheme, implementation, prepared, activations)


def check_quantize(kind, spec, scheme, rounding="nearest_even"):
    """Each shard gets its part of one device's codes, and no values move."""
    w = np.array(normal(4, 6, 1024))
    w[1, 2, 300], w[2, 3, 7], w[3, 0] = np.nan, np.inf, abs(w[3, 0])
    key = jax.random.key(0) if rounding == "stochastic" else None
    expected = nf.quantize(w, scheme, rounding=rounding, key=key, implementation="xla")
    mesh = mesh_of(kind or AxisType.Auto)
    sharding = jax.NamedSharding(mesh, spec)
    with jax.set_mesh(kind and mesh):
        placed = jax.device_put(w, sharding) if kind else w
        jitted = jax.jit(
            lambda w: nf.quantize(w, scheme, rounding=rounding, key=key), in_shardings=sharding
        )
        compiled = jitted.lower(placed).compile()
        q = compiled(placed)
    for actual, wanted in zip(jax.tree.leaves(q), jax.tree.leaves(expected), strict=True):
        assert np.asarray(actual).tobytes() == np.asarray(wanted).tobytes()
    text = compiled.as_text()
    assert has_kernel(text, "quantize") == (library.why_not() is None) and not moved_bits(text)
    print("agrees:", kind, spec, scheme, rounding)


def check_awkward_sizes():
    """A weight that the kernel's layout cannot split stays spread, and ragged blocks are right."""
    mesh = mesh_of(AxisType.Auto)
    x = normal(8, 100, seed=1)
    q = nf.quantize(jax.device_put(normal(24, 100), jax.NamedSharding(mesh, P("a"))), "int4").T
    prepared = nf.prepare(q)
    assert nf.choose_implementation(x, prepared).implementation == "xla"
    rows = jax.device_put(x, jax.NamedSharding(mesh, P(None, "b")))
    for w in q, prepared:
        assert relative_error(nf.matmul(rows, w), x @ np.float64(nf.dequantize(q))) < 1e-4
    print("agrees: awkward sizes")


def check_split_super_blocks():
    """A K-quant that is cut within its super-blocks stays spread, and can join one that is not."""
    w, x = normal(32, 512), normal(2, 512, seed=1)
    whole = nf.quantize(w, "q4_k").T
    split = jax.device_put(w, jax.NamedSharding(mesh_of(AxisType.Auto), P(None, ("a", "b"))))
    joined = nf.prepare([nf.prepare(nf.quantize(split, "q4_k").T), whole])
    assert relative_error(nf.matmul(x, joined), np.tile(x @ np.float64(whole), 2)) < 1e-4
    check(AxisType.Explicit, "row", "q4_k", 16)


def check_unset_mesh():
    """The operands' types have explicit axes, but no mesh is set."""
    x, w = normal(8, 128, seed=1), normal(128, 128)
    split = jax.device_put(w, jax.NamedSharding(mesh_of(AxisType.Explicit), P("a")))

    def product(x, w):
        return nf.matmul(x, nf.prepare(nf.quantize(w, "int8").T))

    for y in product(x, split), jax.jit(product)(x, split):
        assert relative_error(y, x @ nf.fake_quantize(w, "int8").T) < 1e-4
        assert y.sharding.spec == P(None, "a")
    print("agrees: unset mesh")


def check_transformations():
    """Scanned layers under FSDP, their gradient, a partly manual `shard_map`, and an export."""
    mesh = mesh_of(AxisType.Auto)
    x, w = normal(8, 128, seed=1), normal(2, 128, 128) / 11
    stack = jax.vmap(lambda w: nf.quantize(w, "mxfp4", axis=0))
    first, second = np.float64(nf.dequantize(stack(w)))
    rows = jax.device_put(x, jax.NamedSharding(mesh, P("a")))
    w = nf.prepare(stack(jax.device_put(w, jax.NamedSharding(mesh, P(None, None, "a")))))

    def layers(x, w):
        layer = jax.checkpoint(lambda x, w: (jax.vmap(lambda row: nf.matmul(row, w))(x), None))
        return jax.lax.scan(layer, x, w)[0]

    text = jax.jit(layers).lower(rows, w).compile().as_text()
    assert has_kernel(text) == (library.why_not() is None) and moved_bits(text) <= 8 * w.nbytes / 2
    specs = {"in_specs": (P("b"), P()), "out_specs": P("b"), "axis_names": {"b"}}
    leaves, structure = jax.tree.flatten(w)
    exported = jax.export.export(jax.jit(lambda x, w: layers(x, structure.unflatten(w))))
    for y in (
        layers(rows, w),
        jax.jit(jax.shard_map(layers, mesh=mesh, **specs))(rows, w),
        exported(rows, leaves).call(rows, leaves),
    ):
        assert relative_error(y, x @ first @ second) < 1e-4
    gradient = jax.jit(jax.grad(lambda x, w: jnp.sum(layers(x, w))))(rows, w)
    assert relative_error(gradient, np.ones_like(x) @ second.T @ first.T) < 1e-4

    def rounded_layers(x, w):
        def layer(x, w):
            return x + nf.matmul(nf.quantize(x, "int8"), w), None

        return jax.lax.scan(layer, x, w)[0].sum()

    columns = jax.device_put(x, jax.NamedSharding(mesh, P(None, "b")))
    text = jax.jit(jax.value_and_grad(rounded_layers)).lower(columns, w).compile().as_text()
    assert " conditional(" not in text, "a collective in a branch can deadlock on a CPU"
    print("agrees: transformations")


def check_shard_map(implementation):
    """Each device multiplies its own rows by its own weight, and differentiates that."""
    w, x = normal(4, 96, 300), normal(4, 9, 96, seed=1)
    stack = jax.vmap(lambda w: nf.quantize(w, "int4", axis=0))(w)
    mesh = jax.make_mesh((4,), ("a",), (AxisType.Auto,))

    @jax.jit
    @jax.shard_map(mesh=mesh, in_specs=P("a"), out_specs=P("a"))
    def local(x, w):
        y, pull_back = jax.vjp(lambda x: nf.matmul(x, w, implementation), x)
        return y, pull_back(y)[0], nf.dequantize(nf.quantize(x, "nvfp4"))

    prepared, dense = nf.prepare(stack, implementation), np.float64(nf.dequantize(stack))
    y, gradient, rounded = local(x, prepared)
    assert (
        relative_error(y, x @ dense) < 1e-4
        and relative_error(gradient, x @ dense @ dense.mT) < 1e-4
    )
    assert relative_error(rounded[1], nf.fake_quantize(x[1], "nvfp4")) == 0
    native = implementation is None and library.why_not() is None
    assert ("numfmt_matmul" in local.lower(x, prepared).as_text()) == native
    print("agrees:", implementation)


def check_some():
    check(AxisType.Auto, "column", "nvfp4", 1)
    check(AxisType.Explicit, "row", "int8", 16, activations="int8")
    check(None, "fsdp by outputs", "int4", 16, prepared=False)
    check(AxisType.Explicit, "fsdp and row", "nvfp4", 16)
    check(AxisType.Auto, "row", "nvfp4", 1, "xla")
    check_quantize(None, P("a", None, "b"), "int8", "stochastic")
    check_shard_map(None)
    xla._TILE_WEIGHTS = 1  # so that this is decoded in tiles
    check(AxisType.Explicit, "column", "mxfp4", 9, "xla")


def check_quantizing():
    by_channel = [nf.get_scheme(name, block="channel") for name in ("int4", "mxfp6")]
    specs = itertools.cycle([P(None, None, ("b", "a")), P("b", "a"), P(None, "a", "b")])
    for scheme, rounding in itertools.product(
        ["nvfp4", "int4", "int8", *by_channel], ["nearest_even", "stochastic"]
    ):
        check_quantize(None, next(specs), scheme, rounding)
    for kind in KINDS:
        check_quantize(kind, next(specs), "nvfp4")


def check_all():
    schemes = itertools.cycle(["nvfp4", "int8", "int4", "fp8", "mxfp6", "nf4", "bf16", "mxfp4"])
    for kind, split, prepared in itertools.product((*KINDS, None), SPLITS, (True, False)):
        check(kind, split, next(schemes), 16, prepared=prepared)
    for kind, split in zip(itertools.cycle((*KINDS, None)), SPLITS):
        check(kind, split, "int4", 16, prepared=kind is not None, activations="int8")
    for kind, split in itertools.product(KINDS, ("column", "row")):
        check(kind, split, "int8", 16, "xla")
    check_quantizing()
    check_awkward_sizes()
    check(AxisType.Explicit, "fsdp and row", "q4_k", 16)
    check_split_super_blocks()
    check_unset_mesh()
    check_transformations()
    check_shard_map("xla")


if __name__ == "__main__":
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 4)
    globals()[f"check_{sys.argv[1]}"]()
