"""The decoder. Its modules have the names that Hugging Face checkpoints use."""

import functools
import types
from collections.abc import Callable
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from numfmt.formats import Format, round_to
from numfmt.llm.attention import Rotations, attend, einsum
from numfmt.llm.cache import Cache, KeysValues, empty, extended
from numfmt.llm.config import Config
from numfmt.llm.kernels import RMSNorm
from numfmt.llm.rope import rotate
from numfmt.nn.embed import QuantizedEmbed
from numfmt.quant.division import divide
from numfmt.quant.scheme import SchemeLike
from numfmt.training.gradients import dot_states

# The default would let a GPU round float32 operands to 10 mantissa bits.
_PRECISION = lax.Precision.HIGHEST
_RUN = 256


class Projections(nnx.Module):
    """A module with layers that read one input; `pair_projections` can merge them."""

    sharing_an_input: ClassVar[tuple[str, ...]]
    paired: Any = None
    widths: tuple[int, ...] = ()

    def project(self, x: jax.Array) -> list[jax.Array]:
        if self.paired is None:
            return [getattr(self, name)(x) for name in self.sharing_an_input]
        return list(lax.split(self.paired(x), self.widths, x.ndim - 1))

    def joined(self, x: jax.Array) -> jax.Array:
        return jnp.concatenate(self.project(x), -1) if self.paired is None else self.paired(x)


class CacheRounding(nnx.Module):
    """A checkpoint's static scales for its KV cache: the key heads', and then the value heads'."""

    def __init__(self, element: Format, scales: ArrayLike) -> None:
        self.element, self.scales = element, nnx.Variable(jnp.asarray(scales))

    def __call__(self, qkv: jax.Array, rotations: Rotations) -> jax.Array:
        """Keys are rounded as a cache holds them, which is after their rotation."""
        scales = self.scales[...][None, None, :, None]
        heads = scales.size // 2
        rotated, v = lax.split(qkv, (qkv.shape[2] - heads, heads), 2)
        rotated = rotated if rotations is None else rotate(rotated, *rotations)
        kv = jnp.concatenate([rotated[:, :, -heads:], v], 2).astype(jnp.float32)
        rounded = round_to(divide(kv, scales), self.element) * scales
        return jnp.concatenate([rotated[:, :, :-heads], rounded.astype(qkv.dtype)], 2)


class Attention(Projections):
    sharing_an_input = "q_proj", "k_proj", "v_proj"
    cache_rounding: Any = None

    def __init__(self, config: Config, layer: int, linear: Any, norm: Any) -> None:
        width, self.head_dim = config.hidden_size, config.head_dim
        queries = config.num_attention_heads * self.head_dim
        keys = config.num_key_value_heads * self.head_dim
        self.q_proj = linear(width, queries, use_bias=config.qkv_bias)
        self.k_proj = linear(width, keys, use_bias=config.qkv_bias)
        self.v_proj = linear(width, keys, use_bias=config.qkv_bias)
        self.o_proj = linear(queries, width, use_bias=config.output_bias)
        self.q_norm = norm(self.head_dim) if config.qk_norm else None
        self.k_norm = norm(self.head_dim) if config.qk_norm else None
        self.groups = config.num_key_value_heads
        self.window = config.windows[layer]
        self.rope = config.rope if config.uses_rope[layer] else None

    def __call__(
        self, x: jax.Array, start: jax.Array, past: KeysValues | None
    ) -> tuple[jax.Array, KeysValues | None]:
        mixed, past = self.mixed(x, start, past)
        return self.o_proj(mixed), past

    def mixed(
        self, x: jax.Array, start: jax.Array, past: KeysValues | None
    ) -> tuple[jax.Array, KeysValues | None]:
        batch, length, _ = x.shape
        qkv = self.joined(x).reshape(batch, length, -1, self.head_dim)
        if self.q_norm is not None and self.k_norm is not None:
            q, k, v = lax.split(qkv, (qkv.shape[2] - 2 * self.groups, self.groups, self.groups), 2)
            qkv = jnp.concatenate([self.q_norm(q), self.k_norm(k), v], 2)
        positions = start + jnp.arange(length, dtype=start.dtype)
        rotations = self.rope.rotations(positions, self.head_dim) if self.rope else None
        if self.cache_rounding is not None:
            qkv, rotations = self.cache_rounding(qkv, rotations), None
        mixed, past = attend(qkv, rotations, past, start, groups=self.groups, window=self.window)
        return mixed.reshape(batch, length, -1), past


class Mlp(Projections):
    sharing_an_input = "gate_proj", "up_proj"

    def __init__(self, config: Config, linear: Any) -> None:
        sizes = config.hidden_size, config.intermediate_size
        self.gate_proj = linear(*sizes, use_bias=config.mlp_bias)
        self.up_proj = linear(*sizes, use_bias=config.mlp_bias)
        self.down_proj = linear(*sizes[::-1], use_bias=config.mlp_bias)

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.down_proj(self.gated(x))

    def gated(self, x: jax.Array) -> jax.Array:
        gate, up = self.project(x)
        return jax.nn.silu(gate) * up


class Block(nnx.Module):
    def __init__(self, config: Config, layer: int, linear: Any, norm: Any) -> None:
        self.input_layernorm = norm(config.hidden_size)
        self.self_attn = Attention(config, layer, linear, norm)
        self.post_attention_layernorm = norm(config.hidden_size)
        self.mlp = Mlp(config, linear)

    def __call__(
        self, x: jax.Array, start: jax.Array, past: KeysValues | None
    ) -> tuple[jax.Array, KeysValues | None]:
        attended, past = self.self_attn(self.input_layernorm(x), start, past)
        x += attended
        return x + self.mlp(self.post_attention_layernorm(x)), past


def _shared(function: Callable[..., Any]) -> Callable[..., Any]:
    """Layers that are alike share one trace and, outside another jit, one compilation.

    One that trains in low precision cannot, as `jit` would drop the change to its state.
    """
    jitted = jax.jit(function)
    return lambda layer, *args: (function if dot_states(layer) else jitted)(layer, *args)


_run_block = _shared(Block.__call__)


class Llama(nnx.Module):
    """A Llama, Mistral, Qwen2, Qwen3 or SmolLM decoder that computes in `dtype`."""

    def __init__(self, config: Config, *, dtype: DTypeLike = jnp.float32, rngs: nnx.Rngs) -> None:
        self.config, self.dtype = config, jnp.dtype(dtype)
        linear = functools.partial(nnx.Linear, dtype=self.dtype, precision=_PRECISION, rngs=rngs)
        norm = functools.partial(RMSNorm, epsilon=config.rms_norm_eps, dtype=self.dtype, rngs=rngs)
        self.embed_tokens: Any = nnx.Embed(config.vocab_size, config.hidden_size, rngs=rngs)
        self.layers = nnx.List(
            [Block(config, layer, linear, norm) for layer in range(config.num_hidden_layers)]
        )
        self.norm = norm(config.hidden_size)
        self.lm_head: Any = (
            None
            if config.tie_word_embeddings
            else linear(config.hidden_size, config.vocab_size, use_bias=False)
        )

    def __call__(self, tokens: ArrayLike) -> jax.Array:
        """float32 logits `[batch, length, vocabulary]` for tokens `[batch, length]`."""
        return logits(self, hidden_states(self, tokens, None)[0])

    def init_cache(self, batch: int, capacity: int, kv: SchemeLike | None = None) -> Cache:
        """An empty cache with room for `capacity` positions, held in `kv` if that is given.

        `kv` is a scheme, or `"lossless"` for a model that computes in bfloat16.
        """
        shape = batch, self.config.num_key_value_heads, capacity, self.config.head_dim
        layers = [(empty(shape, self.dtype, kv), empty(shape, self.dtype, kv)) for _ in self.layers]
        return Cache(tuple(layers), jnp.int32(0), jnp.int32(0))

    def extend(self, tokens: ArrayLike, cache: Cache) -> tuple[jax.Array, Cache]:
        """Logits for tokens that follow those in `cache`, and the longer cache.

        Tokens that do not fit are an error, or under `jit` give NaN. A lossless cache grows its
        side lists as needed; under `jit` it cannot, so it gives NaN and sets its `shortfall`.
        """
        hidden, longer = hidden_states(self, tokens, cache)
        assert longer is not None
        return logits(self, hidden), longer


def abstract_model(config: Config, dtype: DTypeLike) -> Llama:
    """With shapes for weights. One key serves them all, as drawing a key for each takes seconds."""
    rngs: Any = types.SimpleNamespace(params=functools.cache(lambda: jax.random.key(0)))
    return nnx.eval_shape(lambda: Llama(config, dtype=dtype, rngs=rngs))


def stored_name(path: tuple[Any, ...]) -> str:
    """What checkpoints call the variable at this path in a module."""
    return ".".join([*map(str, path[:-1]), "bias" if path[-1] == "bias" else "weight"])


def tensor_name(path: tuple[Any, ...]) -> str:
    return ("" if path[:1] == ("lm_head",) else "model.") + stored_name(path)


def check_vocabulary(model: Llama, tokens: np.ndarray) -> None:
    vocabulary = model.config.vocab_size
    if (outside := tokens[(tokens < 0) | (tokens >= vocabulary)]).size:
        raise ValueError(f"the token {outside[0]} is outside the vocabulary of {vocabulary}")


def embedded(model: Llama, tokens: ArrayLike) -> jax.Array:
    table = model.embed_tokens
    if isinstance(table, QuantizedEmbed):
        return table(tokens).astype(model.dtype)
    return jnp.take(table.embedding[...], tokens, 0).astype(model.dtype)


def hidden_states(
    model: Llama,
    tokens: ArrayLike,
    cache: Cache | None,
    on_input: Callable[[jax.Array], None] = lambda _: None,
) -> tuple[jax.Array, Cache | None]:
    """The last block's output. `on_input` gets each block's input."""
    tokens = jnp.asarray(tokens)
    if tokens.ndim != 2 or not tokens.size or not jnp.issubdtype(tokens.dtype, jnp.integer):
        raise ValueError(
            f"tokens must be integers [batch, length], not {tokens.dtype} {tokens.shape}"
        )
    if cache is not None and not isinstance(cache.length, jax.core.Tracer):
        needed, capacity = int(cache.length) + tokens.shape[1], cache.capacity
        if needed > capacity:
            raise ValueError(f"the cache has room for {capacity} positions, not {needed}")
    x = embedded(model, tokens)
    start = jnp.int32(0) if cache is None else cache.length
    layers = []
    for index, block in enumerate(model.layers):
        on_input(x)
        x, past = _run_block(block, x, start, None if cache is None else cache.layers[index])
        layers.append(past)
    if cache is None:
        return x, None
    longer = extended(cache, layers, tokens.shape[1])
    if not isinstance(longer.shortfall, jax.core.Tracer) and longer.shortfall:
        longer = extended(longer.grown(), layers, tokens.shape[1])
    return jnp.where(longer.shortfall > 0, jnp.nan, x), longer


def logits(model: Llama, hidden: jax.Array) -> jax.Array:
    head = model.lm_head if model.lm_head is not None else model.embed_tokens
    return _run_head(head, model.norm, hidden)


@_shared
def _run_head(head: Any, norm: Any, hidden: jax.Array) -> jax.Array:
    x = norm(hidden)
    if isinstance(head, nnx.Embed):
        return einsum("...d,vd->...v", x, head.embedding[...].astype(x.dtype))
    if isinstance(head, QuantizedEmbed):
        return head.attend(x.astype(jnp.float32))
    return head(x).astype(jnp.float32)


def likeliest(scores: jax.Array) -> jax.Array:
    """`argmax` over the last axis. XLA on CPU vectorizes only plain maxima, so those go first."""
    widths = [(0, 0)] * (scores.ndim - 1) + [(0, -scores.shape[-1] % _RUN)]
    padded = lax.optimization_barrier(jnp.pad(scores, widths, constant_values=-jnp.inf))
    runs = padded.reshape(*scores.shape[:-1], -1, _RUN)
    best = runs.max(-1).argmax(-1)
    within = jnp.take_along_axis(runs, best[..., None, None], -2)[..., 0, :].argmax(-1)
    return (best * _RUN + within).astype(jnp.int32)
