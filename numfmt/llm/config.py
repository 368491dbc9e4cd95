"""A decoder's sizes and options."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, Literal

from numfmt.llm.rope import Rope

# The function that reads the `config.json` of each `model_type`. `llm.register` fills this table.
READERS: dict[str, Callable[[Mapping[str, Any]], "Config"]] = {}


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
        """Read a parsed `config.json`. A key that may change the results is applied or refused.

        Raises:
          ValueError: if its `model_type` is not registered, or a key is not supported.
        """
        model_type = config.get("model_type")
        if model_type not in READERS:
            classes = config.get("architectures")
            named = f" ({classes[0]})" if classes else ""
            known = ", ".join(READERS)
            raise ValueError(
                f"model_type {model_type!r}{named} is not supported; these are: {known}"
            )
        return READERS[model_type](config)

    def but(self, **changes: Any) -> "Config":
        """With these fields replaced."""
        return dataclasses.replace(self, **changes)

    def experts_in(self, layer: int) -> Experts | None:
        return None if self.experts is None or layer in self.experts.dense_layers else self.experts
