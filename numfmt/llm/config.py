"""A decoder's sizes and options."""

import dataclasses
from collections.abc import Mapping
from typing import Any, Literal

from numfmt.llm.layers.rope import Rope

# `from_dict` adds this key to what it hands an architecture. A registered one may pass that on to
# a known type, which must not refuse the keys that are the registered one's own.
_CHECKED_BY_CALLER = "_checked_by_caller"


@dataclasses.dataclass(frozen=True)
class Experts:
    """A token takes `active` of `count` MLPs of width `size`, except in the `dense_layers`."""

    count: int
    active: int
    size: int
    normalized: bool = True
    dense_layers: tuple[int, ...] = ()


@dataclasses.dataclass(frozen=True)
class Config:
    """Make one with `from_dict`. `windows` and `uses_rope` have an entry for each layer.

    Attributes:
      max_length: the most positions, which RoPE scaling may stretch past those that are stated.
      max_position_embeddings: the positions that `config.json` states.
      norm: `"rms+1"` scales by one plus its weight.
      gated: whether the MLP has a gate.
      fused_qkv: whether one matrix holds them `"in_turn"`, or `"by_head"`; None for three.
      fused_mlp: whether one matrix holds the gate and then the up projection.
      parallel: whether attention and the MLP read the same residual stream.
      output_norms: whether their outputs have norms too.
      window_rope: for layers with a window, if they have their own.
      attention_scale: of the scores; by default `head_dim ** -0.5`.
      attention_cap: scores go through a tanh of this size.
      logit_cap: and so do the logits.
    """

    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    num_attention_heads: int
    _: dataclasses.KW_ONLY
    num_key_value_heads: int
    head_dim: int
    max_length: int
    rms_norm_eps: float
    rope: Rope
    windows: tuple[int | None, ...]
    uses_rope: tuple[bool, ...]
    qkv_bias: bool
    output_bias: bool
    mlp_bias: bool
    qk_norm: bool
    tie_word_embeddings: bool
    start_token: int
    model_type: str = "llama"
    max_position_embeddings: int | None = None
    stop_tokens: tuple[int, ...] = ()
    norm: Literal["rms", "rms+1", "layer"] = "rms"
    activation: str = "silu"
    gated: bool = True
    fused_qkv: Literal["in_turn", "by_head"] | None = None
    fused_mlp: bool = False
    parallel: bool = False
    output_norms: bool = False
    learned_positions: bool = False
    embedding_scale: float = 1.0
    window_rope: Rope | None = None
    attention_scale: float | None = None
    attention_cap: float | None = None
    logit_cap: float | None = None
    experts: Experts | None = None

    @classmethod
    def from_dict(cls, config: Mapping[str, Any]) -> "Config":
        """Read a parsed `config.json`. A key that may change the results is applied or refused."""
        from numfmt.llm.models import architecture_for
        from numfmt.llm.models.keys import check_keys

        architecture = architecture_for(config)
        found = architecture.config({**config, _CHECKED_BY_CALLER: True})
        found = found.but(model_type=architecture.model_type)
        if architecture.keys is not None and _CHECKED_BY_CALLER not in config:
            check_keys(config, architecture.keys, found)
        return found

    def but(self, **changes: Any) -> "Config":
        """With these fields replaced."""
        return dataclasses.replace(self, **changes)

    def experts_in(self, layer: int) -> Experts | None:
        return None if self.experts is None or layer in self.experts.dense_layers else self.experts
