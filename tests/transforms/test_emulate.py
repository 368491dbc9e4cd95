"""`emulate`, against the same functions written out in NumPy's float16."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import numfmt as nf
from numfmt.emulation import Arithmetic
from tests.support import assert_same_floats, normal, relative_error

X, Y = normal(2, 64)
HALF_X, HALF_Y = np.float16(X), np.float16(Y)


@pytest.mark.compiler
def test_xla_skips_no_rounding():
    def formula(x, y, sqrt=jnp.sqrt):
        return (x * y + x) / 3 - sqrt(abs(y)) * 0.1 + x**2

    actual = jax.jit(nf.emulate(formula, "fp16"))(X, Y)
    assert_same_floats(actual, formula(HALF_X, HALF_Y, np.sqrt))
    assert actual.dtype == jnp.float32


def test_arguments_are_rounded_once_from_their_own_precision():
    above_a_tie = 1 + 2**-8 + 2**-40
    given = above_a_tie, np.float64([above_a_tie]), jnp.float16(1 + 2**-10), 3
    results = nf.emulate(lambda *args: args, "bf16")(*given)
    assert [np.ravel(each)[0] for each in results] == [1 + 2**-7, 1 + 2**-7, 1, 3]
    assert nf.emulate(lambda x: x, "fp32", rounding="up")(1 + 2**-40) == 1 + 2**-23
    assert nf.emulate(lambda: jnp.asarray(X)[0], "fp16")() == HALF_X[0]


@pytest.mark.compiler
def test_control_flow_and_custom_rules_are_emulated():
    @jax.custom_vjp
    def third(x):
        return x / 3

    third.defvjp(lambda x: (third(x), None), lambda _, dy: (5 * dy,))

    def function(x, y):
        total, partial = lax.scan(lambda s, v: (s + jax.jit(third)(v), s), 0.0, x)
        grown = jax.vmap(lambda v: lax.while_loop(lambda v: v < 9, lambda v: v * 1.7, abs(v)))(y)
        chosen = lax.cond(total > 100, jnp.negative, jax.checkpoint(lambda v: v * 1.1), grown)
        return partial, lax.platform_dependent(chosen, tpu=jnp.cos, default=lambda v: v + 0.3)

    grown = abs(HALF_Y)
    while (grown < 9).any():
        grown = np.where(grown < 9, grown * 1.7, grown)
    expected = np.append(0, np.add.accumulate(HALF_X / 3)[:-1]), grown * 1.1 + 0.3
    jax.tree.map(assert_same_floats, jax.jit(nf.emulate(function, "fp16"))(X, Y), expected)
    assert jax.grad(nf.emulate(third, "fp16"))(1.0) == 5


def test_a_derivative_inside_is_emulated_and_one_outside_passes_through():
    def loss(x, y):
        return (x * y * x).sum()

    inside = jax.jit(nf.emulate(jax.grad(loss), "fp16"))(X, Y)
    assert_same_floats(inside, HALF_X * HALF_Y + HALF_X * HALF_Y)
    outside = jax.jit(jax.grad(nf.emulate(loss, "fp16"), 1))(X, Y)
    assert_same_floats(outside, np.float32(HALF_X) ** 2)


def test_rules_give_mixed_precision():
    def function(x, y):
        with jax.named_scope("block"), jax.named_scope("norm"):
            z = x * y
        return z * x, z + y, x - y

    rules = {"norm": "fp32", "add": Arithmetic("bf16", "down"), "sub": None}
    product, total, difference = jax.jit(nf.emulate(function, "fp16", rules=rules))(X, Y)
    z = np.float64(HALF_X) * HALF_Y
    assert_same_floats(product, np.float16(z * HALF_X))
    assert_same_floats(total, nf.round_to(z + HALF_Y, "bf16", "down"))
    assert_same_floats(difference, np.float32(HALF_X) - HALF_Y)
    with pytest.raises(ValueError, match="'block/exp' matches no operation"):
        jax.eval_shape(nf.emulate(function, "fp16", rules={"block/exp": "fp32"}), X, Y)


def test_stochastic_rounding_does_not_stagnate():
    def count(start):
        return lax.fori_loop(0, 2000, lambda _, total: total + 1, start)

    assert nf.emulate(count, "bf16")(0.0) == 256
    run = jax.jit(nf.emulate(count, "bf16", rounding="stochastic"))
    totals = run(jnp.zeros(400), key=jax.random.key(0))
    assert totals.mean() == pytest.approx(2000, rel=0.01) and 50 < totals.std() < 120
    assert (totals != run(jnp.zeros(400), key=jax.random.key(1))).mean() > 0.9
    with pytest.raises(ValueError, match="needs a key"):
        run(0.0)


def test_overflow_follows_the_format_and_a_mask_stays_infinite():
    def square(name, **options):
        return nf.emulate(jnp.square, name, **options)(300.0)

    assert np.isinf(square("fp16")) and np.isnan(square("e4m3"))
    assert square("fp16", saturate=True) == square("fp16", rounding="toward_zero") == 65504
    assert (
        relative_error(jax.jit(nf.emulate(jax.nn.softmax, "e4m3"))(X[:4]), jax.nn.softmax(X[:4]))
        < 0.1
    )


def test_updates_samples_and_explicit_casts():
    def function(x, key):
        return x.at[1].add(2.0**-40), x.astype(jnp.float8_e5m2), jax.random.normal(key, (64,))

    run = jax.jit(nf.emulate(function, "bf16", rounding="up"))
    added, narrow, drawn = run(jnp.array([1.1, 1.0]), key := jax.random.key(0))
    assert added[1] == 1 + 2**-7 and narrow.tolist() == [1, 1]
    assert_same_floats(drawn, nf.round_to(jax.random.normal(key, (64,)), "bf16", "up"))


def test_numfmts_own_roundings_are_not_taken_apart():
    def roundings(x):
        return nf.round_to(x, "e4m3"), nf.fake_quantize(x, "mxfp4")

    expected = roundings(np.float32(HALF_X))
    jax.tree.map(assert_same_floats, nf.emulate(roundings, "fp16")(X), expected)


@pytest.mark.compiler
def test_a_long_chain_is_not_fused_and_a_root_finder_is_entered():
    def root(x):
        def newton(_, y):
            for _ in range(12):
                y = (y + x / y) / 2
            return y

        return lax.custom_root(lambda y: y * y - x, x, newton, lambda g, y: y / g(1.0))

    compiled = jax.jit(nf.emulate(root, "fp16")).lower(2.0).compile()
    assert compiled(2.0) == np.sqrt(np.float16(2))
    assert compiled.as_text().count('inlineable="false"') >= 36


def test_jaxs_own_conjugate_gradients_are_emulated():
    a = normal(16, 16) @ normal(16, 16).T / 16 + np.eye(16, dtype=np.float32)

    def solve(a, b):
        return jax.scipy.sparse.linalg.cg(lambda v: a @ v, b, maxiter=30)[0]

    assert (
        1e-4
        < relative_error(nf.emulate(solve, "fp16")(a, X[:16]), np.linalg.solve(a, X[:16]))
        < 1e-2
    )


@pytest.mark.parametrize(
    ("function", "name"),
    [
        (jnp.linalg.cholesky, "cholesky"),
        (jnp.fft.rfft, "fft"),
        (lambda x: jnp.nextafter(x, 2), "nextafter"),
        (lambda x: jax.pure_callback(np.sin, x, x), "pure_callback"),
    ],
)
def test_what_cannot_be_emulated_is_named(function, name):
    with pytest.raises(ValueError, match=f"cannot emulate {name}"):
        jax.eval_shape(nf.emulate(function, "fp16"), jnp.eye(2))
    jax.eval_shape(nf.emulate(function, "fp16", rules={name: None}), jnp.eye(2))


def test_under_shard_map():
    local = jax.shard_map(
        lambda x: lax.psum(x / 3, "a"),
        mesh=jax.make_mesh((1,), "a", (jax.sharding.AxisType.Auto,)),
        in_specs=jax.P("a"),
        out_specs=jax.P(),
    )
    run = jax.jit(nf.emulate(local, "fp16", rounding="stochastic"))
    assert 1e-4 < relative_error(run(X, key=jax.random.key(0)), X / 3) < 1e-3


def row_of(rows, text):
    (row,) = [each for each in rows if text in each.source]
    return row


def test_a_profile_finds_the_lines_that_break():
    def softmax(x):
        scaled = x * 1.3
        weights = jnp.exp(scaled)
        total = jnp.where(x > -99, weights, 0).sum()
        return weights / total

    rows = nf.emulation.profile(softmax, "fp16", np.float32([-20, 0.1, 1, 10]))
    assert [row.line - softmax.__code__.co_firstlineno for row in rows[1:]] == [1, 2, 3, 4]
    broken = row_of(rows, "exp")
    assert (broken.overflow, broken.underflow, broken.effect) == (0.25, 0.25, np.inf)
    assert [row.source for row in rows if row.first_nan] == ["return weights / total"]
    assert row_of(rows, "1.3").overflow == row_of(rows, "/ total").overflow == 0
    assert max(row.effect for row in rows if row is not broken) < 1e-3
    assert "weights = jnp.exp(scaled)" in str(rows) and len(rows.plot().axes) == 2


@pytest.mark.parametrize("loop", ["scan", "while"])
def test_a_lines_effect_is_the_change_that_its_rounding_alone_makes(loop):
    def function(x):
        def step(carry):
            with jax.named_scope("sum"):
                total = carry[1] + x
            return carry[0] + 1, total

        start = 0, jnp.ones_like(x)
        if loop == "scan":
            return lax.scan(lambda carry, _: (step(carry), None), start, length=50)[0][1]
        return lax.while_loop(lambda carry: carry[0] < 50, step, start)[1]

    x = np.float32(HALF_X[: 8 if loop == "scan" else 64] / 64)
    alone = nf.emulate(function, "fp32", rules={"sum": "fp16"})(x)
    found = row_of(nf.emulation.profile(function, "fp16", x), "carry[1] + x").effect
    assert found == pytest.approx(
        relative_error(alone, function(x)), 0.01 if loop == "scan" else 0.3
    )


def test_a_format_as_accumulator_rounds_each_step():
    def reductions(x):
        partial = jnp.cumsum(x.reshape(8, 8), 1)
        return abs(x).sum(), partial, (1 + x / 8).prod(), abs(x) @ jnp.ones(64)

    total, partial, product, dot = jax.jit(nf.emulate(reductions, "fp16", accumulator="fp16"))(X)
    assert total == dot == np.add.accumulate(abs(HALF_X))[-1] != abs(HALF_X).sum()
    assert_same_floats(partial, np.add.accumulate(HALF_X.reshape(8, 8), 1))
    assert product == np.multiply.accumulate(1 + HALF_X / 8)[-1]

    def sums(x):
        return x.sum(0), jnp.ones(len(x)) @ x

    noisy = jax.jit(nf.emulate(sums, "bf16", rounding="stochastic", accumulator="bf16"))
    for totals in noisy(jnp.ones((1000, 256)), key=jax.random.key(0)):
        assert totals.mean() == pytest.approx(1000, rel=0.01)


def test_a_card_sums_dots_and_convolutions():
    x, w = abs(normal(3, 2, 256)), abs(normal(256, 4, seed=1))

    def products(x, w):
        layout = "NWC", "WIO", "NWC"
        return x @ w, lax.conv_general_dilated(x, w[None], (1,), "VALID", None, None, layout)

    def run(accumulator):
        rules = {"inputs": "e4m3"}
        return nf.emulate(products, "fp32", accumulator=accumulator, rules=rules)(x, w)

    expected = nf.emulation.matmul(x, w, inputs="e4m3", accumulator="H100")
    for result in run("H100"):
        assert_same_floats(result, expected)
    with pytest.raises(ValueError, match="cannot emulate cumsum: no tensor core"):
        nf.emulate(jnp.cumsum, "fp16", accumulator="H100")(X)
