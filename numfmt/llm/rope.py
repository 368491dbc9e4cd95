"""Rotary position embeddings, and the scalings that stretch them to longer contexts."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

# Each kind of scaling, and the options that it applies.
_KINDS = {
    "default": (),
    "linear": ("factor",),
    "dynamic": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor"),
    "yarn": ("factor", "attention_factor", "beta_fast", "beta_slow", "truncate"),
    "longrope": ("factor", "attention_factor", "short_factor", "long_factor"),
}
_ORIGINAL = "original_max_position_embeddings"


@dataclasses.dataclass(frozen=True)
class Rope:
    """Fields have their `config.json` names, except that `context` is the unscaled length."""

    theta: float = 10_000.0
    kind: str = "default"
    factor: float = 1.0
    context: int = 2048
    low_freq_factor: float = 1.0
    high_freq_factor: float = 4.0
    beta_fast: float = 32.0
    beta_slow: float = 1.0
    truncate: bool = True
    attention_factor: float | None = None
    partial_rotary_factor: float = 1.0
    short_factor: tuple[float, ...] = ()
    long_factor: tuple[float, ...] = ()

    @classmethod
    def from_config(cls, config: Mapping[str, Any], context: int) -> "Rope":
        """Read a parsed `config.json`, whose `max_position_embeddings` is `context`."""
        options = _options_in(config)
        kind = options.pop("rope_type", options.pop("type", "default"))
        if kind not in _KINDS:
            raise ValueError(f"rope_type {kind!r} is not supported; these are: {', '.join(_KINDS)}")
        needs = {"default": [], "longrope": ["short_factor", "long_factor"]}.get(kind, ["factor"])
        if missing := [key for key in needs if key not in options]:
            raise ValueError(f"rope_type {kind!r} needs a {missing[0]}")
        theta = options.pop("rope_theta", config.get("rope_theta", cls.theta))
        partial = options.pop("partial_rotary_factor", config.get("partial_rotary_factor", 1))
        options.pop("finetuned", None)  # YaRN's authors record it, and it changes nothing
        original = options.pop(_ORIGINAL, context)
        if kind in ("llama3", "yarn", "longrope"):  # as in transformers, the outer value wins
            original = config.get(_ORIGINAL) or original
        if kind == "dynamic":
            original = context
        if kind == "longrope":
            options.setdefault("factor", context / original)
            options |= {key: tuple(options[key]) for key in needs}
        defaults = {field.name: field.default for field in dataclasses.fields(cls)}
        for key, value in options.items():
            if key not in _KINDS[kind] and value != defaults.get(key):
                raise ValueError(f"the RoPE option {key} is not supported for rope_type {kind!r}")
        applied = {key: value for key, value in options.items() if key in _KINDS[kind]}
        return cls(float(theta), kind, context=original, partial_rotary_factor=partial, **applied)

    @property
    def stretched_length(self) -> int:
        """The positions that the scaling reaches. Llama 3's factor is no ratio of lengths."""
        return self.context if self.kind == "llama3" else int(self.context * self.factor)

    def rotations(self, positions: jax.Array, head_dim: int) -> tuple[jax.Array, jax.Array]:
        """Cosines and sines, `[positions, half the values that rotate]`, in float32."""
        head_dim = int(head_dim * self.partial_rotary_factor)
        powers = np.arange(0, head_dim, 2) / head_dim
        rates = jnp.asarray(self.theta**-powers / self.divisors(head_dim), jnp.float32)
        if self.kind == "dynamic":  # the base grows once the sequence outruns the context
            excess = jnp.maximum((positions[-1] + 1).astype(jnp.float32) / self.context - 1, 0)
            rates *= (1 + self.factor * excess) ** np.float32(-powers * head_dim / (head_dim - 2))
        if self.kind == "longrope":
            short, long = np.array([self.short_factor, self.long_factor], np.float32)
            rates /= jnp.where(positions[-1] >= self.context, long, short)
        angles = positions.astype(jnp.float32)[:, None] * rates[None]
        return jnp.cos(angles) * self.gain, jnp.sin(angles) * self.gain

    def divisors(self, head_dim: int) -> np.ndarray:
        """Of each frequency, as far as they do not depend on the length."""
        frequencies = self.theta ** -(np.arange(0, head_dim, 2) / head_dim)
        kept = self._share_unscaled(frequencies, head_dim)
        return np.ones_like(frequencies) / (kept + (1 - kept) / self.factor)

    @property
    def gain(self) -> float:
        stretch = math.log(max(self.factor, 1))
        if self.kind == "longrope":
            return self.attention_factor or math.sqrt(1 + stretch / math.log(self.context))
        return (self.attention_factor or 1 + 0.1 * stretch) if self.kind == "yarn" else 1.0

    def _share_unscaled(self, frequencies: np.ndarray, head_dim: int) -> np.ndarray | float:
        """Fast rotations keep their rate, slow ones are divided by the factor, and some blend."""
        if self.kind == "llama3":
            turns = self.context * frequencies / (2 * math.pi)
            return np.interp(turns, [self.low_freq_factor, self.high_freq_factor], [0, 1])
        if self.kind == "yarn":
            low, high = (
                head_dim * math.log(self.context / (2 * math.pi * turns), self.theta) / 2
                for turns in (self.beta_fast, self.beta_slow)
            )
            if self.truncate:
                low, high = math.floor(low), math.ceil(high)
            low, high = max(low, 0), min(high, head_dim - 1)
            return 1 - np.clip((np.arange(head_dim // 2) - low) / (high - low or 0.001), 0, 1)
        return 0.0 if self.kind == "linear" else 1.0


def _options_in(config: Mapping[str, Any]) -> dict[str, Any]:
    """RoPE's options, which transformers 4 calls `rope_scaling` and 5 calls `rope_parameters`."""
    old, new = (
        {key: value for key, value in (config.get(name) or {}).items() if value is not None}
        for name in ("rope_scaling", "rope_parameters")
    )
    if not old:
        return new
    # With both, transformers drops `rope_parameters`, and even the base that it holds.
    kept = {"rope_theta": Rope.theta, **config, "rope_type": old.get("type"), **old}
    for key, value in new.items():
        if value != kept.get(key) and value != "default":
            raise ValueError(
                f"the config has rope_scaling, which would override the {key} in its "
                "rope_parameters; state both in one of them"
            )
    return old


def rotate(x: jax.Array, cos: jax.Array, sin: jax.Array) -> jax.Array:
    """Rotate `[batch, positions, heads, head_dim]`, pairing each half of what rotates."""
    half = cos.shape[-1]
    first, second, rest = jnp.split(x.astype(jnp.float32), (half, 2 * half), -1)
    cos, sin = cos[None, :, None], sin[None, :, None]
    rotated = [first * cos - second * sin, second * cos + first * sin, rest]
    return jnp.concatenate(rotated, -1).astype(x.dtype)
