"""The decoder. Its modules have the names that Llama's checkpoints use."""

import functools
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from numfmt.llm.config import Config
from numfmt.llm.layers.attention import einsum
from numfmt.llm.layers.cache import Cache, Layer, empty, extended, is_narrow
from numfmt.llm.layers.kernels import OnePlusRMSNorm, RMSNorm
from numfmt.llm.models import ARCHITECTURES
from numfmt.nn.embed import QuantizedEmbed
from numfmt.quant import QArray
from numfmt.quant.scheme import SchemeLike
from numfmt.training.gradients import dot_states

# The default would let a GPU round float32 operands to 10 mantissa bits.
_PRECISION = lax.Precision.HIGHEST
_RUN = 256
_PROBE_TOKENS = 64
_NORMS: dict[str, Any] = {
    "rms": RMSNorm,
    "rms+1": OnePlusRMSNorm,
    "layer": functools.partial(nnx.LayerNorm, use_fast_variance=False),
}


def _shared(function: Callable[..., Any]) -> Callable[..., Any]:
    """Layers that are alike share one trace and, outside another jit, one compilation.

    One that trains in low precision cannot, as `jit` would drop the change to its state.
    """
    jitted = jax.jit(function)
    return lambda layer, *args: (function if dot_states(layer) else jitted)(layer, *args)


@_shared
def run_block(block: Any, x: jax.Array, start: jax.Array, past: Layer | None) -> Any:
    return block(x, start, past)


class Streamed(Sequence[Any]):
    """Blocks that are made when they are wanted, so that one is held at a time."""

    def __init__(self, count: int, make: Callable[[int], Any]) -> None:
        self._count, self._make = count, make

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: Any) -> Any:
        return self._make(range(self._count)[index])

    def __iter__(self) -> Iterator[Any]:
        return map(self._make, range(self._count))


class Decoder(nnx.Module):
    """A language model of any registered architecture, which computes in `dtype`."""

    embed_positions: Any = None

    def __init__(self, config: Config, *, dtype: DTypeLike = jnp.float32, rngs: nnx.Rngs) -> None:
        self.config, self.dtype = config, jnp.dtype(dtype)
        linear = functools.partial(_linear, dtype=self.dtype, precision=_PRECISION, rngs=rngs)
        norm = functools.partial(
            _NORMS[config.norm], epsilon=config.rms_norm_eps, dtype=self.dtype, rngs=rngs
        )
        self.embed_tokens: Any = nnx.Embed(config.vocab_size, config.hidden_size, rngs=rngs)
        if config.learned_positions:
            self.embed_positions = nnx.Embed(config.max_length, config.hidden_size, rngs=rngs)
        block = ARCHITECTURES[config.model_type].block
        self.layers: Any = nnx.List(
            [block(config, layer, linear, norm) for layer in range(config.num_hidden_layers)]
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

        `kv` is a scheme, or `"lossless"` for a model that computes in bfloat16. For a scheme of
        under 8 bits, the model first reads a few fixed tokens, to find the means of its keys.
        """
        shape = batch, self.config.num_key_value_heads, capacity, self.config.head_dim
        layers: list[Layer] = [
            (empty(shape, self.dtype, kv), empty(shape, self.dtype, kv))
            for _ in self.config.windows
        ]
        if isinstance(keys := layers[0][0], QArray) and is_narrow(keys.scheme):
            layers = [(*pair, each) for pair, each in zip(layers, _probed(self), strict=True)]
        return Cache(tuple(layers), jnp.int32(0), jnp.int32(0))

    def extend(self, tokens: ArrayLike, cache: Cache) -> tuple[jax.Array, Cache]:
        """Logits for tokens that follow those in `cache`, and the longer cache.

        Tokens that do not fit are an error, or under `jit` give NaN. A lossless cache grows its
        side lists as needed; under `jit` it cannot, so it gives NaN and sets its `shortfall`.
        """
        hidden, longer = hidden_states(self, tokens, cache)
        assert longer is not None
        return logits(self, hidden), longer


def _probed(model: Decoder) -> Iterator[jax.Array]:
    """Fit each layer's `Vectors` for a narrow cache, on tokens that depend on no prompt."""
    config = model.config
    # Frequent tokens have low numbers, and the very lowest are special ones.
    exponents = np.random.RandomState(0).uniform(0.3, 1, (1, min(_PROBE_TOKENS, config.max_length)))
    x = embedded(model, (config.vocab_size**exponents).astype(np.int32))
    for block in model.layers:
        x, vectors = _probe_block(block, x)
        yield lax.stop_gradient(jax.block_until_ready(vectors) if is_streamed(model) else vectors)


@jax.jit
def _probe_block(block: Any, x: jax.Array) -> tuple[jax.Array, jax.Array]:
    vectors = block.self_attn.fitted_vectors(block.input_layernorm(x))
    return block(x, jnp.int32(0), None)[0], vectors


def _linear(inputs: int, outputs: int, *, stack: int = 0, rngs: Any, **options: Any) -> nnx.Linear:
    layer = nnx.Linear(inputs, outputs, rngs=rngs, **options)
    if stack:
        initialize = nnx.initializers.lecun_normal(batch_axis=(0,))
        layer.kernel = nnx.Param(initialize(rngs.params(), (stack, inputs, outputs)))
    return layer


def is_streamed(model: Any) -> bool:
    return isinstance(getattr(model, "layers", None), Streamed)


def with_blocks(model: Decoder, blocks: Any) -> Decoder:
    """A copy with these blocks: a list, or `Streamed` ones."""
    copy = nnx.clone(model)
    copy.layers = nnx.static(blocks) if isinstance(blocks, Streamed) else nnx.data(nnx.List(blocks))
    return copy


def abstract_model(config: Config, dtype: DTypeLike) -> Decoder:
    """With shapes for weights. One key serves them all, as drawing a key for each takes seconds."""
    rngs: Any = types.SimpleNamespace(params=functools.cache(lambda: jax.random.key(0)))
    return nnx.eval_shape(lambda: Decoder(config, dtype=dtype, rngs=rngs))


def check_vocabulary(model: Decoder, tokens: np.ndarray) -> None:
    vocabulary = model.config.vocab_size
    if (outside := tokens[(tokens < 0) | (tokens >= vocabulary)]).size:
        raise ValueError(f"the token {outside[0]} is outside the vocabulary of {vocabulary}")


def embedded(model: Decoder, tokens: ArrayLike, start: Any = 0) -> jax.Array:
    def rows(table: Any, index: Any) -> jax.Array:
        found = (
            table(index)
            if isinstance(table, QuantizedEmbed)
            else jnp.take(table.embedding[...], index, 0)
        )
        return found.astype(model.dtype)

    x = rows(model.embed_tokens, tokens)
    if model.embed_positions is not None:
        x += rows(model.embed_positions, start + jnp.arange(x.shape[1], dtype=jnp.int32)[None])
    return x if model.config.embedding_scale == 1 else x * model.config.embedding_scale


def hidden_states(
    model: Decoder, tokens: ArrayLike, cache: Cache | None
) -> tuple[jax.Array, Cache | None]:
    """The last block's output."""
    tokens = jnp.asarray(tokens)
    if tokens.ndim != 2 or not tokens.size or not jnp.issubdtype(tokens.dtype, jnp.integer):
        raise ValueError(
            f"tokens must be integers [batch, length], not {tokens.dtype} {tokens.shape}"
        )
    if cache is not None and not isinstance(cache.length, jax.core.Tracer):
        needed, capacity = int(cache.length) + tokens.shape[1], cache.capacity
        if needed > capacity:
            raise ValueError(f"the cache has room for {capacity} positions, not {needed}")
    start = jnp.int32(0) if cache is None else cache.length
    x = embedded(model, tokens, start)
    layers = []
    for index, block in enumerate(model.layers):
        x, past = run_block(block, x, start, None if cache is None else cache.layers[index])
        layers.append(jax.block_until_ready(past) if is_streamed(model) else past)
    if cache is None:
        return x, None
    longer = extended(cache, layers, tokens.shape[1])
    if not isinstance(longer.shortfall, jax.core.Tracer) and longer.shortfall:
        longer = extended(longer.grown(), layers, tokens.shape[1])
    return jnp.where(longer.shortfall > 0, jnp.nan, x), longer


def logits(model: Decoder, hidden: jax.Array) -> jax.Array:
    head = model.lm_head if model.lm_head is not None else model.embed_tokens
    return capped(model, _run_head(head, model.norm, hidden))


def capped(model: Decoder, scores: jax.Array) -> jax.Array:
    """Pass the head's scores through the model's tanh, if it has one."""
    cap = model.config.logit_cap
    return cap * jnp.tanh(scores / cap) if cap else scores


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
