"""A decoder block. Its config says which of the usual parts it has."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax
from jax.typing import ArrayLike

from numfmt.formats import Format, round_to
from numfmt.formats.hadamard import largest_block
from numfmt.llm.config import Config, Experts
from numfmt.llm.layers.attention import Rotations, Scoring, attend, einsum
from numfmt.llm.layers.cache import Layer
from numfmt.llm.layers.channels import Channels, Vectors, fitted
from numfmt.llm.layers.kernels import OnePlusRMSNorm
from numfmt.llm.rope import rotate
from numfmt.ops.experts import by_group, expert, has_grouped_kernel
from numfmt.quant import QArray
from numfmt.quant.division import divide
from numfmt.tracing.matrices import in_tiles

_ACTIVATIONS: dict[str, Callable[[jax.Array], jax.Array]] = {
    "silu": jax.nn.silu,
    "relu": jax.nn.relu,
    "gelu": functools.partial(jax.nn.gelu, approximate=False),
    "tanh_gelu": jax.nn.gelu,
}


class Projections(nnx.Module):
    """A module with layers that read one input; `pair_projections` can merge them."""

    sharing_an_input: tuple[str, ...]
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
    by_head = False
    reverse_only = False
    cap: float | None = None

    def __init__(self, config: Config, layer: int, linear: Any, norm: Any) -> None:
        width, self.head_dim = config.hidden_size, config.head_dim
        queries = config.num_attention_heads * self.head_dim
        keys = config.num_key_value_heads * self.head_dim
        if config.fused_qkv:
            self.qkv_proj = linear(width, queries + 2 * keys, use_bias=config.qkv_bias)
            self.sharing_an_input, self.by_head = ("qkv_proj",), config.fused_qkv == "by_head"  # type: ignore[assignment]
        else:
            self.q_proj = linear(width, queries, use_bias=config.qkv_bias)
            self.k_proj = linear(width, keys, use_bias=config.qkv_bias)
            self.v_proj = linear(width, keys, use_bias=config.qkv_bias)
        self.o_proj = linear(queries, width, use_bias=config.output_bias)
        self.q_norm = norm(self.head_dim) if config.qk_norm else None
        self.k_norm = norm(self.head_dim) if config.qk_norm else None
        self.groups, self.cap = config.num_key_value_heads, config.attention_cap
        scale = config.attention_scale
        self.scale = self.head_dim**-0.5 if scale is None else scale
        self.window = config.windows[layer]
        rope = (self.window and config.window_rope) or config.rope
        self.rope = rope if config.uses_rope[layer] else None

    def __call__(
        self, x: jax.Array, start: jax.Array, past: Layer | None
    ) -> tuple[jax.Array, Layer | None]:
        batch, length, _ = x.shape
        qkv = self._normalized(self._heads(self.joined(x)))
        positions = start + jnp.arange(length, dtype=start.dtype)
        rotations = self.rope.rotations(positions, self.head_dim) if self.rope else None
        if self.cache_rounding is not None:
            qkv, rotations = self.cache_rounding(qkv, rotations), None
        scoring = Scoring(self.groups, self.scale, self.window, self.cap, self.reverse_only)
        stored: Any = past and past[:2]
        mixed, kept = attend(qkv, rotations, stored, start, self._channels(past), scoring)
        y = self.o_proj(mixed.reshape(batch, length, -1))
        return y, None if past is None or kept is None else (*kept, *past[2:])

    def fitted_vectors(self, x: jax.Array) -> jax.Array:
        """Fit a narrow cache's stacked `Vectors` to this layer's input for one sequence."""
        qkv = self._normalized(self._heads(self.joined(x))).astype(jnp.float32)
        q, k, v = (each[0] for each in self._split(qkv))
        known = self._known_vectors() or Vectors.neutral(self.groups, self.head_dim)
        return fitted(known, q, k, v, self._rotating_pairs()).stacked()

    def _split(self, qkv: jax.Array) -> Any:
        return lax.split(qkv, (qkv.shape[2] - 2 * self.groups, self.groups, self.groups), 2)

    def _normalized(self, qkv: jax.Array) -> jax.Array:
        if self.q_norm is None or self.k_norm is None:
            return qkv
        q, k, v = self._split(qkv)
        return jnp.concatenate([self.q_norm(q), self.k_norm(k), v], 2)

    def _rotating_pairs(self) -> int:
        return int(self.head_dim * self.rope.partial_rotary_factor) // 2 if self.rope else 0

    def _heads(self, qkv: jax.Array) -> jax.Array:
        """`[batch, length, heads, head_dim]`: the queries' heads, the keys' and the values'."""
        batch, length, _ = qkv.shape
        if self.by_head:
            qkv = qkv.reshape(batch, length, -1, 3, self.head_dim).swapaxes(2, 3)
        return qkv.reshape(batch, length, -1, self.head_dim)

    def _channels(self, past: Layer | None) -> Channels | None:
        """Say what this layer's cache takes out of its keys and values, if anything."""
        if past is None or not isinstance(past[0], QArray):
            return None
        # The centres' part of a score is a bias, which would escape the cap.
        may_centre = not self.cap
        if len(past) > 2:
            return Channels(past[2], self.rope, largest_block(self.head_dim), may_centre)
        if (known := self._known_vectors()) is None:
            return None
        return Channels(known.stacked(), self.rope, 1, may_centre and self.k_norm is None)

    def _known_vectors(self) -> Vectors | None:
        """Return what the biases and the keys' norm put in each channel, if the layer has any."""
        layers = [self.paired] if self.paired is not None else []
        layers = layers or [getattr(self, name) for name in self.sharing_an_input]
        biases = [getattr(layer, "bias", None) for layer in layers]
        has_biases = all(bias is not None for bias in biases)
        if not has_biases and self.k_norm is None:
            return None
        vectors = Vectors.neutral(self.groups, self.head_dim)
        if has_biases:
            joined = jnp.concatenate([bias[...].astype(jnp.float32) for bias in biases])  # type: ignore[index]
            _, k, v = (each[0, 0] for each in self._split(self._heads(joined[None, None])))
            vectors = vectors._replace(value_centre=v)
            if self.k_norm is None:  # It comes after the bias, which is then no longer added.
                return vectors._replace(key_centre=k, first_key_centre=k)
        return vectors._replace(key_gain=vectors.key_gain * self._key_gain()[None])

    def _key_gain(self) -> jax.Array:
        """The size that the keys' norm gives each channel, once RoPE has mixed its pairs."""
        weight = self.k_norm.scale[...].astype(jnp.float32)  # type: ignore[union-attr]
        gain = jnp.abs(1 + weight if isinstance(self.k_norm, OnePlusRMSNorm) else weight)
        half = self._rotating_pairs()
        first, second, rest = jnp.split(gain, (half, 2 * half))
        gain = jnp.concatenate([*[jnp.maximum(first, second)] * 2, rest])
        return jnp.where(gain > 0, gain, 1)


class Mlp(Projections):
    sharing_an_input = "gate_proj", "up_proj"
    activation, gated = "silu", True

    def __init__(self, config: Config, inner: int, linear: Any) -> None:
        linear = functools.partial(linear, use_bias=config.mlp_bias)
        self.activation, self.gated = config.activation, config.gated
        names = ["gate_up_proj"] if config.fused_mlp else [*["gate_proj"] * config.gated, "up_proj"]
        self.sharing_an_input = tuple(names)  # type: ignore[assignment]
        for name in names:
            setattr(self, name, linear(config.hidden_size, inner * (1 + config.fused_mlp)))
        self.down_proj = linear(inner, config.hidden_size)

    def __call__(self, x: jax.Array) -> jax.Array:
        parts, activation = self.project(x), _ACTIVATIONS[self.activation]
        if not self.gated:
            return self.down_proj(activation(parts[0]))
        gate, up = parts if len(parts) == 2 else jnp.split(parts[0], 2, -1)
        return self.down_proj(activation(gate) * up)


class Router(nnx.Module):
    """It is no `nnx.Linear`, so that it stays dense."""

    def __init__(self, weight: jax.Array) -> None:
        self.weight = nnx.Param(weight)

    def __call__(self, x: jax.Array) -> jax.Array:
        return jax.nn.softmax(einsum("td,ed->te", x, self.weight[...].astype(x.dtype)))


class MixtureOfExperts(nnx.Module):
    """`experts` is one MLP whose weights are stacked. Each is read only for its own tokens."""

    def __init__(self, config: Config, experts: Experts, linear: Any) -> None:
        if experts.active > experts.count:
            raise ValueError(f"a token cannot take {experts.active} of {experts.count} experts")
        self.routing = experts
        self.gate = Router(linear(config.hidden_size, experts.count, use_bias=False).kernel[...].T)
        self.experts = Mlp(config, experts.size, functools.partial(linear, stack=experts.count))

    def __call__(self, x: jax.Array) -> jax.Array:
        rows, active = x.reshape(-1, x.shape[-1]), self.routing.active
        shares, chosen = lax.top_k(self.gate(rows), active)
        shares = shares / shares.sum(1, keepdims=True) if self.routing.normalized else shares
        order = jnp.argsort(chosen.ravel())
        sizes = jnp.bincount(chosen.ravel(), length=self.routing.count)
        leaves = jax.tree.leaves(self.experts, is_leaf=has_grouped_kernel)
        run = by_group if any(map(has_grouped_kernel, leaves)) else _in_turn
        y = run(operator.call, self.experts, rows[order // active], sizes)
        y = y[jnp.argsort(order)].reshape(len(rows), active, -1) * shares[..., None].astype(y.dtype)
        return y.sum(1).reshape(x.shape)


def _in_turn(function: Any, stacks: Any, x: jax.Array, sizes: jax.Array) -> jax.Array:
    """As `by_group`, in a loop that skips the experts that no row takes."""
    tiles = in_tiles(x, sizes)

    def one_tile(each: tuple[jax.Array, ...]) -> jax.Array:
        tile, owner, used = each
        return lax.cond(
            used, lambda: function(expert(stacks, owner), tile), lambda: jnp.zeros_like(tile)
        )

    return tiles.restored(lax.map(one_tile, (tiles.rows, tiles.owners, tiles.used)))


class Block(nnx.Module):
    parallel = False
    attention_output_norm: Any = None
    mlp_output_norm: Any = None

    def __init__(self, config: Config, layer: int, linear: Any, norm: Any) -> None:
        self.input_layernorm = norm(config.hidden_size)
        self.self_attn = Attention(config, layer, linear, norm)
        self.post_attention_layernorm = norm(config.hidden_size)
        experts, self.parallel = config.experts_in(layer), config.parallel
        self.mlp: Any = (
            MixtureOfExperts(config, experts, linear)
            if experts
            else Mlp(config, config.intermediate_size, linear)
        )
        if config.output_norms:
            self.attention_output_norm = norm(config.hidden_size)
            self.mlp_output_norm = norm(config.hidden_size)

    def __call__(
        self, x: jax.Array, start: jax.Array, past: Layer | None
    ) -> tuple[jax.Array, Layer | None]:
        attended, past = self.self_attn(self.input_layernorm(x), start, past)
        if self.attention_output_norm is not None:
            attended = self.attention_output_norm(attended)
        middle = x + attended
        y = self.mlp(self.post_attention_layernorm(x if self.parallel else middle))
        return middle + (y if self.mlp_output_norm is None else self.mlp_output_norm(y)), past
