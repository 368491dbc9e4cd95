"""The PTX that the compiler makes of our kernels, evaluated: what the interpreter cannot run."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from numfmt.autotune.predictions import product_on
from numfmt.bench.offline import machine_code
from numfmt.ops.backends.weight_kernels import Quantized
from numfmt.ops.layouts.tiles import Tiles
from pallas_kernels.block_scaled.config import Rule
from pallas_kernels.weight_only.config import Config
from pallas_kernels.weight_only.layout import Layout, pack
from pallas_kernels.weight_only.lossless_layout import reordered
from tests.lossless.samples import weights
from tests.pallas_kernels import ptx
from tests.pallas_kernels.test_lossless import tiles as lossless_tiles
from tests.pallas_kernels.test_weight_only import LAYOUTS, name, random_weight, values
from tests.support import in_a_new_process, normal

pytestmark = pytest.mark.kernel


@pytest.fixture(autouse=True)
def compiler():
    pytest.importorskip("jax_cuda13_plugin")


def launched_with(function, *arguments):
    """The arrays that reach the function's one kernel, its grid, and its output's type."""
    program = jax.make_jaxpr(function)(*arguments)
    while True:
        equations = program.jaxpr.eqns
        (at,) = (i for i, each in enumerate(equations) if "mpmd_map" in str(each))
        before = program.jaxpr.replace(eqns=equations[:at], outvars=equations[at].invars)
        arguments = jax.core.eval_jaxpr(before, program.consts, *jax.tree.leaves(arguments))
        params = equations[at].params
        if "meshes" in params:
            return params["meshes"][0].grid, arguments, equations[at].outvars[0].aval
        program = params.get("jaxpr") or params["call"]


def evaluated(function, *arguments, code=None):
    return ptx.run(code or machine_code(function, *arguments), *launched_with(function, *arguments))


def decoded(layout, tiles, patches=None, mma=False):
    from pallas_kernels.weight_only import proof

    proof.decoded.clear_cache()
    function = functools.partial(proof.decoded, layout=layout, mma=mma, interpret=False)
    return evaluated(function, tiles, patches).reshape(-1, 256) * layout.factor


def every_pattern(layout):
    """Each code in each place of a word; with each scale byte, or each zero point."""
    from pallas_kernels.weight_only import proof

    codes, terms = proof.every_pattern(layout)
    if not layout.has_word_terms:
        return codes, terms
    row = np.arange(256, dtype=np.uint32)[:, None]
    terms = random_weight(layout, 256, 256)[1]
    zeros = (0x4300 | row // 16) << 16
    return (codes + row).astype(
        np.uint8
    ) % 16, terms if layout.kind == "nf4" else zeros | terms & 0xFFFF


@pytest.mark.parametrize(
    ("layout", "mma"), [*((layout, False) for layout in LAYOUTS), (Layout("fp8"), True)], ids=name
)
@pytest.mark.sampled(6)
def test_each_decoder_on_every_pattern(layout, mma):
    codes, terms = every_pattern(layout)
    expected = values(layout, codes, terms)
    actual = decoded(layout, jax.jit(functools.partial(pack, layout))(codes, terms)[0], mma=mma)
    exact = ~np.isnan(expected) if mma else np.full(codes.shape, True)
    if layout.kind == "mxfp4":  # past these scales, a value is no bf16
        exact = ((terms > 0) & (terms < 253)).repeat(32, 1)
    np.testing.assert_array_equal(actual[exact], expected[exact])


def test_the_lossless_decoder_on_every_sign_mantissa_and_code():
    w = (0.02 * normal(192, 256)).astype(jnp.bfloat16)
    exponent, byte = np.indices((16, 256), np.uint16)
    spread = (byte >> 7 << 15 | 108 + exponent << 7 | byte & 127).view(jnp.bfloat16)
    w[:128, ::8], w[128:132] = spread.reshape(128, 32), weights(4, 256)
    packed = lossless_tiles(w)
    actual = decoded(packed.layout, packed.data[0], packed.patches)
    np.testing.assert_array_equal(
        actual.astype(w.dtype).view(np.uint16), np.asarray(reordered(w.view(np.uint16)))
    )


def test_a_wrong_instruction_is_noticed(monkeypatch):
    from pallas_kernels.weight_only import fragments, proof

    wrong = fragments._PAIRWISE["sub"].replace("0xBF80BF80", "0xBF803F80")
    monkeypatch.setitem(fragments._PAIRWISE, "sub", wrong)
    with pytest.raises(AssertionError, match="Mismatched"):
        test_each_decoder_on_every_pattern(Layout("int8"), False)
    proof.decoded.clear_cache()


def product(layout, config):
    from pallas_kernels.weight_only import kernel

    return lambda *operands: kernel._product(*operands, layout, config, False, 80)


def compiled_for_ampere(layout, config, operands):
    return machine_code(product(layout, config), *operands, architecture=80)


def on_ampere(layout, config, *operands):
    """With its `cp.async`, `ldmatrix` and `mma`. The result has the padding rows too."""
    operands = jax.device_get(operands)
    code = in_a_new_process(compiled_for_ampere, layout, config, operands)
    assert ".target sm_80" in code.ptx and "LDGSTS" in code.sass and code.spilled_bytes == 0
    return evaluated(product(layout, config), *operands, code=code).astype(np.float32).sum(0)


def assert_rounded_once(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=2**-8, atol=1e-4 * expected.std())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("layout", "rows", "config"),
    [
        (Layout("mxfp4"), 11, Config(stages=3, mma=True)),
        *(
            pytest.param(*case, marks=pytest.mark.thorough)
            for case in [
                (Layout("nf4"), 40, Config(split=2, tiles=2, mma=True)),
                (Layout("fp8"), 70, Config(stages=2, mma=True)),
                (Layout("nvfp4", lookup=True), 1, Config(mma=True)),
                (Layout("int4"), 56, Config(split=3, mma=True)),
                (Layout("int8"), 30, Config(tiles=2, mma=True)),
            ]
        ),
    ],
    ids=name,
)
def test_the_whole_ampere_kernel_matches_float64_and_its_prediction(layout, rows, config):
    x, weight = normal(1, rows, 1200).astype(jnp.bfloat16), random_weight(layout, 1200, 128)
    tiles = jax.jit(functools.partial(pack, layout))(*weight)
    scale = np.linspace(1, 2, 128, dtype=np.float32)
    y = on_ampere(layout, config, x, tiles, scale, None, None)
    assert_rounded_once(y[:rows], x[0].astype(float) @ values(layout, *weight).T * scale)
    w = Tiles(tiles, scale, layout, 1200, 128)
    predicted = Quantized(layout.kind).predicted(x[0], w, config, product_on(80))
    np.testing.assert_array_equal(y[:rows].astype(jnp.bfloat16), predicted)


@pytest.mark.thorough
def test_the_whole_ampere_kernel_on_lossless_weights():
    x, w = normal(1, 3, 1000).astype(jnp.bfloat16), weights(128, 1000)
    packed, config = lossless_tiles(w), Config(stages=3, mma=True)
    y = on_ampere(packed.layout, config, x, packed.data, np.ones(128, "f4"), packed.patches, None)
    assert_rounded_once(y[:3], x[0].astype(float) @ w.astype(float).T)


@pytest.mark.thorough
def test_the_whole_ampere_kernel_on_experts():
    layout, owners = Layout("int8"), np.array([1, -1, 0], np.int32)
    x, (codes, _) = normal(3, 8, 600).astype(jnp.bfloat16), random_weight(layout, 600, 128)
    tiles = jax.vmap(lambda codes: pack(layout, codes, None))(codes.reshape(2, 64, 600))
    y = on_ampere(layout, Config(mma=True), x, tiles, np.ones((2, 64), "f4"), None, owners)
    expected = x.astype(float) @ values(layout, codes, None).reshape(2, 64, 600)[owners].mT
    assert_rounded_once(y.reshape(3, 8, 64)[::2], expected[::2])


E2M1, E4M3, E5M2 = jnp.float4_e2m1fn, jnp.float8_e4m3fn, jnp.float8_e5m2
RULES = [
    Rule(E2M1, 16, "e4m3"),
    Rule(E2M1, 16, "e4m3", ceil=True, stochastic=True, points=16, signs=0x5A3C),
    Rule(E2M1, 16, "reciprocal", points=16, signs=0xD7E8, rounds_rotation=True),
    Rule(E4M3, 32, "e8m0"),
    Rule(E5M2, 32, "e8m0", ceil=True),
    Rule(E4M3, 32, "e8m0", stochastic=True),
]


def cast_blocks(bits, rules, converts_fp4, interpret):
    """A kernel around the block-scaled cast's steps, without TMA, which the evaluator lacks."""
    from jax.experimental.pallas import mosaic_gpu as plgpu

    from pallas_kernels import threads
    from pallas_kernels.block_scaled import blocks, cast
    from pallas_kernels.block_scaled.instructions import largest_magnitude

    def each_thread(bits, square):
        settings = [jnp.uint32(each) for each in (np.float32(0.37).view(np.uint32), 1, 126)]
        results = [square]
        for rule in rules:
            own = blocks.rotated(bits, rule)
            extents = map(largest_magnitude, cast._in_blocks(own, rule))
            results += cast._one_thread(
                rule, converts_fp4, own, bits[0], *settings, bits[1], square, *extents
            )
        return [jnp.concatenate([each.reshape(-1) for each in [*results, bits, bits]])[:64]]

    def all_threads(bits):
        (first,) = threads.per_thread(lambda own: [own[0]], bits, run=32, interpret=interpret)
        square = threads.largest_among_neighbours(first, 16, interpret)
        (words,) = threads.per_thread(each_thread, bits, square, run=32, interpret=interpret)
        return threads.as_bytes(words, interpret)

    def body(source, target):
        target[...] = all_threads(plgpu.load(source, layout=threads.by_thread(32), optimized=False))

    if interpret:
        return all_threads(bits)
    out_type = jax.ShapeDtypeStruct((128 * 64 * 4,), jnp.uint8)
    return plgpu.kernel(body, out_type=out_type, grid=(1,), grid_names=("block",))(bits)


def compiled_for_blackwell(function, bits):
    return machine_code(function, bits, architecture=100)


@pytest.mark.parametrize("on_blackwell", [False, True])
def test_the_block_casts_are_what_the_interpreter_runs(on_blackwell):
    x = normal(128, 32) ** 3 * 2.0 ** np.linspace(-20, 12, 128)[:, None]
    x[:4], x[5, 3], x[6, 4], x[7:20, 5] = 0, -0.0, -1e-30, -0.0
    x[20:40] = np.random.default_rng(0).integers(-24, 25, (20, 32)) / 4  # with ties
    x[40:70, ::2] *= 2.0 ** -np.arange(30)[:, None]
    bits = x.astype(jnp.bfloat16).astype(np.float32).view(np.uint32).reshape(-1)
    rules = RULES[:1] if on_blackwell else RULES
    function = functools.partial(cast_blocks, rules=rules, converts_fp4=on_blackwell)
    compiled = functools.partial(function, interpret=False)
    code = in_a_new_process(compiled_for_blackwell, compiled, bits) if on_blackwell else None
    assert not on_blackwell or "F2FP.SATFINITE.E2M1" in code.sass
    expected = jax.jit(functools.partial(function, converts_fp4=False, interpret=True))(bits)
    np.testing.assert_array_equal(evaluated(compiled, bits, code=code), expected)
