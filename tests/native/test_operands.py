"""Each native entry point refuses an array of the wrong type or size, whatever Python checked."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import numfmt as nf
from numfmt.llm.layers import attention, cache, kernels
from numfmt.llm.layers.channels import Channels, Vectors
from numfmt.llm.rope import Rope
from numfmt.lossless import archive
from numfmt.native import library
from numfmt.ops import scaled_native
from numfmt.ptq import products, triangular
from tests.lossless.samples import weights
from tests.support import forget_traces, normal

pytestmark = pytest.mark.usefixtures("native")


def product(storage, x=None):
    w = weights(40, 256)
    stored = nf.lossless.compress(w, storage) if storage in ("fixed", "tiered") else None
    prepared = nf.prepare((stored or nf.quantize(w, storage)).T, "native")
    x = jnp.ones((1, 256)) if x is None else x
    return lambda: nf.matmul(x, prepared, "native")


def scaled_product():
    q = nf.quantize(normal(16, 256), "nvfp4")
    return lambda: scaled_native.product(q, q.T)


def attend():
    q = nf.quantize(normal(1, 16, 2, 256), nf.get_scheme("int4", block=16))
    query, bias = jnp.ones((1, 2, 2, 256)), jnp.ones((2, 16))
    return lambda: nf.dot_product_attention(query, q, q, bias, bias > 0, implementation="native")


def self_attend():
    past = (cache.empty((1, 1, 8, 32), jnp.float32, "int4"),) * 2
    taken_out = Channels(Vectors.neutral(1, 32).stacked(), Rope(), 32, True)
    operands = jnp.ones((1, 2, 4, 32)), (jnp.ones((2, 16)),) * 2, past, jnp.int32(0), taken_out
    return lambda: attention.in_one_call(*operands, attention.Scoring(1, 1.0))


def normalize():
    norm = kernels.RMSNorm(48, dtype=jnp.float32, rngs=nnx.Rngs(0))
    return lambda: norm(jnp.ones((2, 48)))


CALLS = {
    "int4": lambda: product("int4"),
    "nvfp4 by int8": lambda: product("nvfp4", nf.quantize(normal(2, 256), "int8")),
    "nf4": lambda: product("nf4"),
    "q4_k": lambda: product("q4_k"),
    "mxfp6": lambda: product("mxfp6"),
    "bf16": lambda: product("bf16"),
    "fixed": lambda: product("fixed"),
    "tiered": lambda: product("tiered"),
    "quantize": lambda: lambda: nf.quantize(normal(4, 64), "nvfp4", implementation="native"),
    "scaled_matmul": scaled_product,
    "attention": attend,
    "self_attention": self_attend,
    "rms_norm": normalize,
    "int16_matmul": lambda: (
        lambda: products.in_int16(normal(9, 64), normal(7, 64), (False, False), None)
    ),
    "triangular": lambda: (
        lambda: triangular.positive_definite_solve(jnp.eye(16), jnp.ones((16, 16)))
    ),
    "rounding_trials": lambda: lambda: nf.ptq.gptq(normal(16, 32), jnp.eye(32), "nvfp4"),
}


def calls_made_by(function, monkeypatch):
    """The arguments of each `library.call`, with zeros for its operands."""
    made, call = [], library.call

    def record(kernel, results, operands, settings, **options):
        zeros = jax.tree.map(lambda a: np.zeros(a.shape, a.dtype), [*operands])
        made.append((kernel, results, zeros, settings))
        return call(kernel, results, operands, settings, **options)

    with monkeypatch.context() as patch:
        patch.setattr(library, "call", record)
        forget_traces()
        function()
    return made


@pytest.mark.parametrize("name", CALLS)
def test_a_cast_or_a_shortened_operand_is_refused(name, monkeypatch):
    made = calls_made_by(CALLS[name](), monkeypatch)
    assert made
    for kernel, results, operands, settings in made:
        jax.block_until_ready(library.call(kernel, results, operands, settings))
        for index, operand in enumerate(operands):
            if operand is None or (kernel == "self_attention" and index < 6):
                continue  # the old cache is never read, as the new one takes its place
            # Attention takes scales of any floating-point type.
            faults = [operand.astype(np.int16 if kernel == "attention" else np.float16)]
            # Maxima take any number of values, and activations and their scales are extended.
            if operand.ndim and kernel != "amax" and not (kernel == "matmul" and index < 2):
                faults.append(operand[..., : operand.shape[-1] // 8])
            for fault in faults:
                changed = [*operands[:index], fault, *operands[index + 1 :]]
                if fault.size or operand.size > 8:  # an empty array stands for none
                    with pytest.raises(Exception, match="wrong type or size for"):
                        jax.block_until_ready(library.call(kernel, results, changed, settings))


def test_an_archive_with_parts_of_the_wrong_size_is_refused(monkeypatch):
    made = []
    monkeypatch.setattr(archive, "_WORTH_THE_SPEED", 1.1)
    code, parts = archive.encode(w := normal(45, 403).astype(jnp.bfloat16))
    with monkeypatch.context() as patch:
        patch.setattr(library, "call_on_host", lambda *call: made.append(call))
        archive.decode(code, parts, w.shape, w.dtype)
    ((kernel, (coded, raw, offsets, out), settings),) = made
    for arrays in [
        (coded[:100], raw, offsets, out),
        (b"\1" * len(coded), raw, offsets, out),
        (coded, raw[:-7], offsets, out),
        (coded, raw, offsets[:1], out),
        (coded, raw, offsets, out.astype(np.uint8)),
    ]:
        with pytest.raises(ValueError, match="wrong type or size for"):
            library.call_on_host(kernel, arrays, settings)
