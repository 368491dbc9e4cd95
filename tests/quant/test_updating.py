"""`QArray.at[...].set`, against dense arrays that were updated and then quantized."""

import dataclasses
import itertools

import flax.serialization
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from numpy import s_

import numfmt as nf
from numfmt.quant import regions
from tests.support import assert_same_floats, in_a_new_process, normal, on_every_jax

THREE_BITS = nf.get_scheme("int4", element="uint3", block=4)
TILES = nf.get_scheme("fp8-block", block=(4, 16))
CEIL = nf.get_scheme("mxfp4", scale="ceil")


def assert_same_bits(actual, expected):
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for a, b in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert (a.shape, a.dtype) == (b.shape, b.dtype)
        np.testing.assert_array_equal(*(np.frombuffer(x.tobytes(), np.uint8) for x in (a, b)))


def with_values(w, index, values):
    w = w.copy()
    w[index] = values
    return w


def random_index(rng, shape):
    def item(length):
        ends = rng.integers(-length - 1, length + 2, 2).tolist()
        return [
            slice(None),
            slice(*ends, int(rng.choice([1, 1, 2, -1]))),
            int(rng.integers(-length, length)),
            rng.integers(-length, length, [(3,), (2, 1), (1, 3)][rng.integers(3)]),
        ][rng.integers(4)]

    items = [item(length) for length in shape]
    start, stop = sorted(rng.integers(len(shape) + 1, size=2))
    if rng.random() < 0.4:
        items[start:stop] = [...]
    if rng.random() < 0.3:
        items.insert(rng.integers(len(items) + 1), None)
    return tuple(items)


def test_indices_select_what_numpy_selects():
    """This runs the reading of an index alone, which compiles nothing."""
    rng = np.random.default_rng(0)
    shape = 3, 4, 5, 2
    positions = np.arange(120).reshape(shape)
    masks = [s_[..., rng.random((5, 2)) < 0.5], s_[:, [True, False, True, True], 1], s_[[], 0]]
    for index in [*masks, *(random_index(rng, shape) for _ in range(1500))]:
        selection = regions.selected(index, shape, None, False)
        expected = positions[index]
        assert selection.shape == expected.shape, index
        if not expected.size:
            continue
        windows = selection.windows
        others = [axis for axis in range(expected.ndim) if axis not in selection.counting]
        expected = expected.transpose([*selection.counting, *others]).reshape(windows.count, -1)
        starts = np.stack([np.broadcast_to(start, windows.count) for start in windows.starts], 1)
        found = [positions[tuple(map(slice, at, at + windows.sizes))].ravel() for at in starts]
        np.testing.assert_array_equal(found, expected, str(index))
        last = {first: window for window, first in enumerate(expected[:, 0])}
        assert np.flatnonzero(windows.kept).tolist() == sorted(last.values())


# Each has a scheme, the length of the quantized axis, and that of the runs that share a scale.
CASES = {
    "bf16": ("bf16", 7, 1),
    "fp8": ("fp8", 7, 7),
    "int8 with zero points": (nf.get_scheme("int8", symmetric=False), 7, 7),
    "nf4": ("nf4", 150, 64),
    "mxfp6": ("mxfp6", 75, 32),
    "int4": (nf.get_scheme("int4", block=16), 57, 16),
    "search": (nf.get_scheme("mxfp4", scale="search"), 96, 32),
    "table scales": (nf.get_scheme("e2m2", scale_format="e5m3fnu"), 75, 32),
    "q4_1": ("q4_1", 96, 32),
    "q6_k": ("q6_k", 512, 256),
    "mxfp4": (CEIL, 75, 32),
    "q4_k": ("q4_k", 576, 256),
    "3 bits": (THREE_BITS, 23, 4),
}


@pytest.mark.sampled(5)
@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("seed", range(4))
def test_an_update_equals_quantizing_the_updated_array(case, seed):
    scheme, length, unit = CASES[case]
    rng = np.random.default_rng([seed, length])
    order = rng.permutation(3)
    axis = int(np.argmax(order))
    shape = tuple(np.array([3, 4, length])[order])
    first, last = sorted(rng.choice(-(-length // unit) + 1, 2, replace=False).tolist())
    w = normal(*shape, seed=seed)
    while True:
        index = list(random_index(rng, shape))
        if len(index) == 3 and not any(item is None or item is ... for item in index):
            index[axis] = slice(first * unit, last * unit)
            if w[tuple(index)].size:
                break
    values = 5 * normal(*w[tuple(index)].shape, seed=9)
    expected = nf.quantize(with_values(w, tuple(index), values), scheme, axis)
    q = nf.quantize(w, scheme, axis).with_fixed_rule()

    @jax.jit
    def updated(q, values, picks):
        return q.at[tuple(index[i] if p is None else p for i, p in enumerate(picks))].set(values)

    picks = [None if isinstance(item, slice) else item for item in index]
    assert_same_bits(updated(q, values, picks), expected.with_fixed_rule())


@pytest.mark.sampled(1)
@pytest.mark.parametrize("scheme", ["bf16", "int8", "q4_k", "mxfp6", TILES, THREE_BITS], ids=str)
def test_the_codes_of_a_qarray_are_copied(scheme):
    length = 512 if scheme == "q4_k" else 70
    part = {"int8": s_[:], "q4_k": s_[256:], THREE_BITS: s_[4:16]}.get(scheme, s_[32:])
    w = normal(3, 8, length)
    values = 3 * normal(*w[0, 4:, part].shape, seed=1)
    q = nf.quantize(w, scheme)
    new = nf.quantize(values, scheme)
    expected = with_values(np.asarray(q), s_[::2, 4:, part], np.asarray(new))

    @jax.jit
    def updated(q, new):
        return q.at[::2, 4:, part].set(new), q.mT.at[jnp.array([2, 0]), part, 4:].set(new.T).mT

    for result in updated(q, new):
        assert_same_floats(result, expected)


@pytest.mark.parametrize("mode", [None, "clip"])
def test_indices_out_of_bounds_act_as_in_jax(mode):
    q = nf.quantize(normal(2, 6, 32), "mxfp4")
    values = normal(2, 2, 32, seed=1)
    rounded = nf.fake_quantize(values, "mxfp4")
    dense = nf.dequantize(q)

    @jax.jit
    def updated(a, values, i):
        sliced = a.at[:, jax.ds(i, 2)].set(values, mode=mode)
        by_row = a.at[jnp.arange(2), i - jnp.arange(2)].set(values[0], mode=mode)
        return sliced, by_row, a.at[:, i].set(values[1], mode=mode)

    for i in -9, -1, 0, 4, 5, 6, 2**31 - 1:
        for actual, expected in zip(updated(q, values, i), updated(dense, rounded, i), strict=True):
            assert_same_floats(actual, expected)
    assert_same_floats(q.at[:, 6].set(0, mode=mode), dense.at[:, 6].set(0, mode=mode))


def test_a_traced_start_along_the_blocks():
    w = normal(2, 23)
    values = normal(2, 8, seed=1)
    q = nf.quantize(w, THREE_BITS)
    update = jax.jit(lambda q, i: q.at[:, jax.ds(i, 8)].set(values))
    for start in 0, 4, 12:
        expected = with_values(w, s_[:, start : start + 8], values)
        assert_same_bits(update(q, start), nf.quantize(expected, THREE_BITS))
    assert_same_bits(update(q, 16), q)
    assert_same_floats(update(q, 5), with_values(np.asarray(q), s_[:, 4:12], np.nan))


@pytest.mark.sampled(1)
@pytest.mark.parametrize("scheme", ["fp8-tensor", TILES, "nvfp4"], ids=str)
def test_each_matrix_of_a_stack_gets_its_own_scales(scheme):
    def stacked(w):
        return nf.stack([nf.quantize(each, scheme) for each in w])

    w = normal(3, 6, 20)
    values = 100 * normal(2, 6, 20, seed=1) * np.float32([1, 50])[:, None, None]
    expected = stacked(with_values(w, [2, 0], values))
    update = jax.jit(lambda q, values: q.at[[2, 0], ...].set(values))
    for given in values, stacked(values):
        assert_same_bits(update(stacked(w), given), expected)


def test_tiles():
    w = normal(10, 40)
    values = normal(6, 16, seed=1)
    updated = jax.jit(lambda q: q.at[16:32, 4:].set(values.T))(nf.quantize(w, TILES).T)
    assert_same_bits(updated.T, nf.quantize(with_values(w, s_[4:, 16:32], values), TILES))


def test_a_tensor_scale_stays_and_nothing_clips():
    w = normal(4, 32)
    w[0, 0] = 10
    q = nf.quantize(w, "nvfp4")
    values = np.linspace(-10, 3, 32, dtype=np.float32)
    update = jax.jit(lambda q, values: q.at[2].set(values))
    assert_same_bits(update(q, values), nf.quantize(with_values(w, 2, values), "nvfp4"))
    assert_same_floats(update(nf.zeros((4, 32), "nvfp4", amax=10), values)[2], update(q, values)[2])
    assert_same_floats(update(q, q[0])[2], q[0])

    with pytest.raises(ValueError, match="too large for the tensor scale"):
        q.at[2].set(1.05 * values)
    is_nan = with_values(np.zeros((4, 32), bool), s_[2, :16], True)
    np.testing.assert_array_equal(np.isnan(update(q, 1.05 * values)), is_nan)

    other = nf.quantize(values / 2, "nvfp4")
    with pytest.raises(ValueError, match="another tensor_scale"):
        q.at[2].set(other)
    assert_same_floats(update(q, other), with_values(np.asarray(q), 2, np.nan))


@pytest.mark.sampled(1)
@pytest.mark.parametrize(
    "options", [{"element": "uint4", "symmetric": False}, {"block": (2, 16)}, {}]
)
def test_rows_of_a_stack_keep_the_tensor_scale_of_their_matrix(options):
    def stacked(w):
        return nf.stack([nf.quantize(each, nf.get_scheme("nvfp4", **options)) for each in w])

    sizes = np.float32([1, 100])[:, None, None]
    w = with_values(normal(2, 4, 32), s_[:, 0, 0], 20) * sizes
    values = normal(2, 2, 32, seed=1) * sizes
    updated = jax.jit(lambda q: q.at[np.array([1, 0]), 2:].set(values[::-1]))(stacked(w))
    assert_same_bits(updated, stacked(with_values(w, s_[:, 2:], values)))


def test_rows_keep_the_basis_of_their_tensor():
    def in_a_basis(i):
        rng = np.random.default_rng(i)
        return dataclasses.replace(
            nf.quantize(normal(3, 32, seed=i), "int8"),
            permutation=jnp.asarray(rng.permutation(32), jnp.int32),
            channel_scale=jnp.asarray(rng.uniform(0.5, 2, 32), jnp.bfloat16),
            rotation=16,
        )

    q = nf.stack([in_a_basis(0), in_a_basis(1)])
    values = normal(2, 32, seed=2)
    updated = np.asarray(jax.jit(lambda q: q.at[:, 1].set(values))(q))
    np.testing.assert_allclose(updated[:, 1], values, atol=0.05)
    assert_same_floats(updated[:, ::2], np.asarray(q)[:, ::2])
    assert_same_floats(jax.jit(lambda q: q.at[0].set(q[1]))(q)[0], q[1])
    with pytest.raises(ValueError, match="must span that axis"):
        q.at[..., :16].set(0)


def test_blocks_that_run_over_heads():
    w = normal(3, 64)
    values = normal(2, 16, seed=1)
    q = nf.quantize(w, "mxfp4").reshape(3, 4, 16)
    expected = nf.quantize(with_values(w, s_[1, 32:], values.ravel()), "mxfp4").reshape(3, 4, 16)
    update = jax.jit(lambda q, values: q.at[1, 2:].set(values))
    for given in values, nf.quantize(values.ravel(), "mxfp4").reshape(2, 16):
        assert_same_bits(update(q, given), expected)
    with pytest.raises(ValueError, match="only the first of those"):
        q.at[..., :8].set(0)


def test_rounding_is_that_of_quantize():
    values = normal(2, 32)
    options = {"rounding": "stochastic", "key": jax.random.key(1)}
    updated = jax.jit(lambda q: q.at[1:].set(values, **options))(nf.zeros((3, 32), "mxfp4"))
    assert_same_floats(updated[1:], nf.quantize(values, "mxfp4", **options))


def test_a_fixed_rule_holds_under_one_jit_and_in_a_scan():
    rows = 1.75 * normal(3, 32)

    @jax.jit
    def filled(q):
        return lax.scan(lambda q, i: (q.at[i].set(jnp.asarray(rows)[i]), None), q, jnp.arange(3))[0]

    plain, ceil = (filled(nf.zeros((3, 32), scheme)) for scheme in ("mxfp4", CEIL))
    assert not np.array_equal(plain, ceil)
    assert_same_floats(plain, nf.quantize(rows, "mxfp4"))
    assert_same_floats(ceil, nf.quantize(rows, CEIL))

    free = nf.quantize(rows, CEIL)
    restored = flax.serialization.from_bytes(ceil, flax.serialization.to_bytes(free))
    assert_same_bits(restored, ceil)
    assert nf.stack([ceil, free, plain]).scheme == CEIL
    assert jax.tree.structure(nf.prepare(ceil.T)) == jax.tree.structure(nf.prepare(free.T))


@pytest.mark.sampled(1)
@pytest.mark.parametrize("scheme", ["bf16", "fp8-tensor", "q4_k", TILES, THREE_BITS], ids=str)
def test_zeros(scheme):
    expected = nf.quantize(np.zeros((5, 40, 6)), scheme, 1).with_fixed_rule()
    assert_same_bits(nf.zeros((5, 40, 6), scheme, 1), expected)


def test_vmap_and_grad():
    w = normal(3, 4, 32)
    values = normal(3, 32, seed=1)
    positions = np.array([3, 0, 9])
    q = nf.quantize(w, "mxfp4")
    update = jax.vmap(lambda q, values, i: q.at[i].set(values))
    expected = nf.quantize(with_values(w, s_[[0, 1], [3, 0]], values[:2]), "mxfp4")
    assert_same_bits(jax.jit(update)(q, values, positions), expected)

    def loss(values):
        return (nf.dequantize(update(q, values, positions))[:, 0] * values).sum()

    assert_same_floats(jax.jit(jax.grad(loss))(values), np.asarray(expected)[:, 0])


def test_get():
    q = nf.quantize(normal(6, 32), TILES)
    assert_same_floats(jax.jit(lambda i: q.at[jax.ds(i, 2)].get())(3), np.asarray(q)[3:5])
    assert_same_floats(q[:, jax.ds(16, 16)], np.asarray(q)[:, 16:])


@pytest.mark.parametrize(
    ("scheme", "change", "cause"),
    [
        ("mxfp4", lambda q: q.at[:, 16:64].set(0), "block of 32 along axis -1.*multiple of 32"),
        ("mxfp4", lambda q: q.T.at[:40].set(0), "block of 32 along axis -2"),
        ("mxfp4", lambda q: q.at[:, ::2].set(0), "block of 32"),
        ("mxfp4", lambda q: jax.jit(lambda i: q.at[:, jax.ds(i, 8)].set(0))(0), "block of 32"),
        ("int8", lambda q: q.at[0, 0].set(0), "all 512 values along axis -1 share a scale"),
        ("fp8-tensor", lambda q: q.at[0].set(0), "all 8 values along axis -2 share a scale"),
        (TILES, lambda q: q.at[1].set(0), "block of 4 along axis -2"),
        ("q4_k", lambda q: q.at[:, :32].set(0), "super-block of 256"),
        ("int8", lambda q: q.at[0].set(np.ones(3)), r"shape \(3,\) do not fit"),
        ("int8", lambda q: q.at[0].add(1), "only set and get"),
        ("int8", lambda q: q.at[0].set(0, mode="wrap"), "wrap"),
        ("int8", lambda q: q.at[0.5].set(0), "not float"),
        ("int8", lambda q: q.at[np.ones(3, bool)].set(0), "mask of shape"),
        ("int8", lambda q: jax.jit(lambda i: q.at[i:].set(0))(0), "use jax.ds"),
        ("int8", lambda q: q.at[:].set(q, rounding="up"), "takes no rounding"),
        ("int8", lambda q: q.at[0].set(nf.quantize(np.ones(512), "fp8")), "element is"),
        ("mxfp4", lambda q: q.at[0].set(nf.quantize(np.ones(1), "mxfp4")), "do not line up"),
        ("int8", lambda _: nf.zeros((2, 32), "nvfp4"), "needs amax"),
        ("int8", lambda _: nf.zeros((2, 32), "nvfp4", amax=0), "positive, finite"),
        ("int8", lambda _: nf.zeros((2, 32), "int8", amax=1), "takes no amax"),
    ],
)
def test_refusals(scheme, change, cause):
    with pytest.raises((ValueError, IndexError, NotImplementedError), match=cause):
        jax.eval_shape(change, jax.eval_shape(lambda: nf.zeros((8, 512), scheme)))


def at_one_position(q, values, i):
    return q.at[:, :, jax.ds(i, 1)].set(values[:, :, None])


def at_a_position_for_each_row(q, values, i):
    rows = jnp.arange(len(q))
    return q.at[rows, :, i + rows].set(values)


def in_a_scan(update):
    def looped(q, values, i):
        return lax.scan(lambda q, j: (update(q, values * j, i + j), None), q, jnp.arange(3))[0]

    return looped


def in_a_while_loop(update):
    return lambda q, values, i: lax.fori_loop(0, i, lambda j, q: update(q, values * j, j), q)


UPDATES = {"one": at_one_position, "each": at_a_position_for_each_row}
LOOPS = {"once": lambda update: update, "while": in_a_while_loop, "scan": in_a_scan}
DONATED = itertools.product(["fp8", "q4_0", "mxfp4", "int4", "int8"], UPDATES, LOOPS)


@pytest.mark.sampled(1)
@pytest.mark.parametrize(
    "case",
    on_every_jax(map(" ".join, DONATED), "int4 each while", "mxfp4 one scan", "int8 one once"),
)
def test_a_donated_tensor_is_updated_in_place(case):
    scheme, positions, loop = case.split()
    q = nf.zeros((2, 2, 8192, 128), scheme)
    values = normal(2, 2, 128)
    compiled = (
        jax.jit(LOOPS[loop](UPDATES[positions]), donate_argnums=0).lower(q, values, 3).compile()
    )
    # XLA on a CPU scatters no 8-bit floats in place. Before jax 0.11, it updates no bf16 so either.
    if jax.__version_info__ < (0, 11):
        copies_scales = scheme in ("mxfp4", "int4")
    else:
        copies_scales = scheme == "mxfp4" and positions == "each"
    allowed = 2**14 + copies_scales * q.scale.nbytes
    assert compiled.memory_analysis().temp_size_in_bytes < allowed
    pointers = [leaf.unsafe_buffer_pointer() for leaf in jax.tree.leaves(q)]
    updated = compiled(q, values, 3)
    assert [leaf.unsafe_buffer_pointer() for leaf in jax.tree.leaves(updated)] == pointers
    assert np.asarray(updated.data[:, :, :8] != updated.data[:, :, -8:]).any()


def update_on_two_devices(update):
    jax.config.update("jax_num_cpu_devices", 2)
    q = nf.quantize(normal(2, 2, 8, 32), "int4")
    values = normal(2, 2, 32, seed=1)
    by_head = jax.P(None, "heads")
    expected = jax.jit(update)(q, values, 3)
    for kind in jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit:
        mesh = jax.make_mesh((2,), ("heads",), (kind,))
        operands = *jax.device_put((q, values), jax.NamedSharding(mesh, by_head)), 3
        specs = {"in_specs": (by_head, by_head, jax.P()), "out_specs": by_head}
        for function in update, jax.shard_map(update, mesh=mesh, **specs):
            compiled = jax.jit(function).lower(*operands).compile()
            assert "all-" not in compiled.as_text()
            updated = compiled(*operands)
            assert_same_bits(updated, expected)
            assert updated.data.sharding.is_equivalent_to(operands[0].data.sharding, 4)


@pytest.mark.sampled(1)
@pytest.mark.parametrize("update", [at_a_position_for_each_row, at_one_position])
def test_an_update_stays_on_its_shards(update):
    in_a_new_process(update_on_two_devices, update)
