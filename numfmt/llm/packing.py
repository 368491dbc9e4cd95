"""A decoder's 16-bit matrices and its embeddings, as packed weights that `matmul` takes."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from numfmt.llm.memory import host_memory
from numfmt.llm.model import Decoder, is_streamed
from numfmt.llm.pairing import pair_projections
from numfmt.nn.embed import QuantizedEmbed
from numfmt.nn.linear import QuantizedLinear
from numfmt.nn.swap import with_kernel
from numfmt.ops import Choice, choose_implementation
from numfmt.quant import QArray, Scheme, get_scheme, platforms, qarray, quantize
from numfmt.quant.qarray import leaf_bytes
from numfmt.quant.sharding import is_sharded
from numfmt.quant.storage import to_stored

_EXACT = {jnp.dtype(jnp.bfloat16): get_scheme("bf16"), jnp.dtype(jnp.float16): get_scheme("fp16")}
_MOST_OF_MEMORY = 0.25  # for a second copy of the weights


def packed(model: Decoder) -> Decoder:
    """The same function, in its fastest form for inference on the device that holds it.

    XLA on CPU copies a 16-bit matrix to float32 at every use, so those are laid out for `matmul`.
    """
    params = nnx.state(model, nnx.Param)
    memory = 0 if is_streamed(model) else host_memory()
    on_cpu = platforms.likely_platform(params) == "cpu" and not is_sharded(params)
    if not on_cpu or leaf_bytes(params) > _MOST_OF_MEMORY * memory:
        return model

    def is_exact(weight: Any) -> bool:
        return weight.dtype in _EXACT and model.dtype in (weight.dtype, jnp.float32)

    def visit(path: tuple, node: Any) -> Any:
        plain = type(node) is nnx.Linear and node.dot_general is jax.lax.dot_general
        if plain and is_exact(node.kernel):
            return with_kernel(node, _as_stored(node.kernel[...], -2))
        if (
            path == ("embed_tokens",)
            and type(node) is nnx.Embed
            and model.lm_head is None
            and is_exact(node.embedding)
        ):
            return QuantizedEmbed(_as_stored(node.embedding[...], 1))
        return node

    model = nnx.recursive_map(visit, model)
    return model if leaf_bytes(model) > _MOST_OF_MEMORY * memory else pair_projections(model)


def with_embeddings(model: Decoder, source: Decoder) -> Decoder:
    """`model` with the embedding and the output head of `source`, which they then share."""
    model = nnx.clone(model)
    model.embed_tokens, model.lm_head = source.embed_tokens, source.lm_head
    return model


def quantize_embeddings(model: Decoder, scheme: Scheme) -> tuple[Decoder, int]:
    """With the embedding and any output head of its own in `scheme`, and the bytes that saves."""
    model = nnx.clone(model)
    table = model.embed_tokens.embedding[...]
    model.embed_tokens = QuantizedEmbed(q := quantize(table, scheme))
    saved = table.nbytes - q.nbytes
    if model.lm_head is not None:
        kernel = model.lm_head.kernel[...]
        model.lm_head = with_kernel(model.lm_head, q := quantize(kernel, scheme, 0))
        saved += kernel.nbytes - q.nbytes
    return model, saved


def backend_of(model: Decoder) -> Choice:
    """What multiplies one token by a layer of the first block."""
    layers = (
        each for _, each in nnx.iter_modules(model.layers[0]) if isinstance(each, QuantizedLinear)
    )
    if (layer := next(layers, None)) is None:
        return Choice("xla", "the weights are dense")
    x = jax.ShapeDtypeStruct((1, layer.in_features), model.dtype)
    return choose_implementation(x, layer.kernel.get_value())


@functools.partial(jax.jit, static_argnums=1)
def _as_stored(w: jax.Array, axis: int) -> QArray:
    codes, order = to_stored(w.view(jnp.uint16), axis)
    return qarray.assemble(codes, None, None, None, _EXACT[w.dtype], order)
