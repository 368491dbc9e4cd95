"""The PTX that the compiler makes of our kernels, evaluated: what the interpreter cannot run."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from numfmt.bench.offline import machine_code
from pallas_kernels.block_scaled import blocks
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


def decoded(layout, tiles, lists=None, mma=False):
    from pallas_kernels.weight_only import proof

    proof.decoded.clear_cache()
    function = functools.partial(proof.decoded, layout=layout, mma=mma, interpret=False)
    return evaluated(function, tiles, lists).reshape(-1, 256) * layout.factor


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


@pytest.mark.parametrize("kind", ["fixed", pytest.param("tiered", marks=pytest.mark.thorough)])
def test_each_lossless_decoder_on_every_sign_mantissa_and_code(kind):
    w = (0.02 * normal(192, 256)).astype(jnp.bfloat16)
    exponent, byte = np.indices((16, 256), np.uint16)
    spread = (byte >> 7 << 15 | 108 + exponent << 7 | byte & 127).view(jnp.bfloat16)
    w[:128, ::8], w[128:132] = spread.reshape(128, 32), weights(4, 256)
    packed = lossless_tiles(w, kind)
    actual = decoded(packed.layout, packed.data[0], packed.lists)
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
    return evaluated(product(layout, config), *operands, code=code).astype(float).sum(0)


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
def test_the_whole_ampere_kernel_matches_float64(layout, rows, config):
    x, weight = normal(1, rows, 1200).astype(jnp.bfloat16), random_weight(layout, 1200, 128)
    tiles = jax.jit(functools.partial(pack, layout))(*weight)
    scale = np.linspace(1, 2, 128, dtype=np.float32)
    y = on_ampere(layout, config, x, tiles, scale, None, None)
    assert_rounded_once(y[:rows], x[0].astype(float) @ values(layout, *weight).T * scale)


@pytest.mark.thorough
def test_the_whole_ampere_kernel_on_lossless_weights():
    x, w = normal(1, 3, 1000).astype(jnp.bfloat16), weights(128, 1000)
    packed, config = lossless_tiles(w, "fixed"), Config(stages=3, mma=True)
    y = on_ampere(packed.layout, config, x, packed.data, np.ones(128, "f4"), packed.lists, None)
    assert_rounded_once(y[:3], x[0].astype(float) @ w.astype(float).T)


@pytest.mark.thorough
def test_the_whole_ampere_kernel_on_experts():
    layout, owners = Layout("int8"), np.array([1, -1, 0], np.int32)
    x, (codes, _) = normal(3, 8, 600).astype(jnp.bfloat16), random_weight(layout, 600, 128)
    tiles = jax.vmap(lambda codes: pack(layout, codes, None))(codes.reshape(2, 64, 600))
    y = on_ampere(layout, Config(mma=True), x, tiles, np.ones((2, 64), "f4"), None, owners)
    expected = x.astype(float) @ values(layout, codes, None).reshape(2, 64, 600)[owners].mT
    assert_rounded_once(y.reshape(3, 8, 64)[::2], expected[::2])


def cast_blocks(bits, interpret):
    """A kernel around every function of `blocks`, without TMA, which the evaluator lacks."""
    from jax.experimental.pallas import mosaic_gpu as plgpu

    from pallas_kernels.block_scaled.random import random_bits
    from pallas_kernels.threads import by_thread, per_thread

    def each_thread(bits):
        rotated, words = blocks.rotated(bits, 0x5A3C), [bits[i] for i in range(3)]
        scaling = [jnp.uint32(each) for each in (np.float32(0.37).view(np.uint32), 1, 126)]
        results = [
            rotated,
            *blocks.mxfp8(bits, blocks.largest(bits), jnp.float8_e4m3fn)[1:],
            *blocks.nvfp4(bits, blocks.largest(bits), scaling, None),
            *blocks.nvfp4(
                rotated,
                blocks.largest(rotated),
                scaling,
                random_bits(words[:2], words[2] + jnp.arange(16, dtype=jnp.uint32)),
            ),
        ]
        return [jnp.concatenate([each.reshape(-1) for each in results] + [bits[:7]])]

    if interpret:
        return per_thread(each_thread, bits, run=16, interpret=True)[0]

    def body(source, target):
        given = plgpu.load(source, layout=by_thread(16), optimized=False)
        (target[...],) = per_thread(each_thread, given, run=16, interpret=False)

    out_type = jax.ShapeDtypeStruct((128 * 48,), jnp.uint32)
    return plgpu.kernel(body, out_type=out_type, grid=(1,), grid_names=("block",))(bits)


def test_the_block_casts_are_what_the_interpreter_runs():
    x = normal(128, 16) ** 3 * 2.0 ** np.linspace(-20, 12, 128)[:, None]
    x[:4], x[5, 3] = 0, -0.0
    bits = x.astype(jnp.bfloat16).astype(np.float32).view(np.uint32).reshape(-1)
    actual = evaluated(functools.partial(cast_blocks, interpret=False), bits)
    np.testing.assert_array_equal(actual, jax.jit(cast_blocks, static_argnums=1)(bits, True))
