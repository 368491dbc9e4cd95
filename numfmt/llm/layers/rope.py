"""Rotary position embeddings, and the scalings that stretch them to longer contexts."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

_KINDS = ("default", "linear", "dynamic", "llama3", "yarn", "longrope")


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
        given = config.get("rope_scaling") or config.get("rope_parameters") or {}
        options = {key: value for key, value in given.items() if value is not None}
        kind = options.pop("rope_type", options.pop("type", "default"))
        if kind not in _KINDS:
            raise ValueError(f"rope_type {kind!r} is not supported; these are: {', '.join(_KINDS)}")
        needs = {"default": [], "longrope": ["short_factor", "long_factor"]}.get(kind, ["factor"])
        if missing := [key for key in needs if key not in options]:
            raise ValueError(f"rope_type {kind!r} needs a {missing[0]}")
        theta = options.pop("rope_theta", config.get("rope_theta", cls.theta))
        original = options.pop("original_max_position_embeddings", context)
        if kind == "longrope":
            original = config.get("original_max_position_embeddings") or original
            options = (
                {"factor": context / original}
                | options
                | {key: tuple(options[key]) for key in needs}
            )
        options.setdefault("partial_rotary_factor", config.get("partial_rotary_factor", 1))
        known = {field.name for field in dataclasses.fields(cls)} - {"theta", "kind", "context"}
        if unknown := sorted(options.keys() - known):
            raise ValueError(f"the RoPE option {unknown[0]} is not supported")
        return cls(
            float(theta), kind, context=context if kind == "dynamic" else original, **options
        )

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


def rotate(x: jax.Array, cos: jax.Array, sin: jax.Array) -> jax.Array:
    """Rotate `[batch, positions, heads, head_dim]`, pairing each half of what rotates."""
    half = cos.shape[-1]
    first, second, rest = jnp.split(x.astype(jnp.float32), (half, 2 * half), -1)
    cos, sin = cos[None, :, None], sin[None, :, None]
    rotated = [first * cos - second * sin, second * cos + first * sin, rest]
    return jnp.concatenate(rotated, -1).astype(x.dtype)
