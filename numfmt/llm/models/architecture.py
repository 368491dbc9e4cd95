"""What an architecture's file gives."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from numfmt.llm.config import Config
from numfmt.llm.layers.block import Block
from numfmt.llm.models.keys import check_keys

# `read_config` adds this key to what it hands a family's function. A registered family may pass
# that on to a known type, which must not refuse the keys that are the registered one's own.
_CHECKED_BY_CALLER = "_checked_by_caller"


class LayerGroup(NamedTuple):
    """Linear layers of a block that read one input.

    Attributes:
      producer: the norm or layer whose outputs, each times a constant, give that input; so it can
        take a folded scale. None if there is none.
      sources: for each input, the producer's output. By default, its own number.
      head: the length of the runs of those outputs that are all mixed alike, so that a rotation
        of each can be folded too. 1 if there are none.
      is_last: whether it is one layer, whose output is the last thing added to the block's.
      readers: the other modules that read that input and stay dense, such as a router.
    """

    layers: tuple[str, ...]
    producer: str | None = None
    sources: Any = None
    head: int = 1
    is_last: bool = False
    readers: tuple[str, ...] = ()

    @property
    def weights(self) -> list[str]:
        return [f"{layer}.weight" for layer in self.layers]


def usual_groups(config: Config, layer: int) -> list[LayerGroup]:
    """Those of `Block`, in the order in which they run."""
    heads, groups, width = config.num_attention_heads, config.num_key_value_heads, config.head_dim
    values = np.arange(groups * width).reshape(-1, width)
    if config.fused_qkv == "by_head":
        values += 2 * width * (1 + np.arange(groups))[:, None]
    elif config.fused_qkv:
        values += (heads + groups) * width
    qkv = (
        ("self_attn.qkv_proj",) if config.fused_qkv else tuple(f"self_attn.{x}_proj" for x in "qkv")
    )
    shared = values.repeat(heads // groups, 0).reshape(-1)  # query heads share value heads
    attention = [
        LayerGroup(qkv, "input_layernorm"),
        LayerGroup(("self_attn.o_proj",), qkv[-1], shared, width),
    ]
    if config.experts_in(layer):
        first = "mlp.experts.gate_proj", "mlp.experts.up_proj"
        return [
            *attention,
            LayerGroup(first, "post_attention_layernorm", readers=("mlp.gate",)),
            LayerGroup(("mlp.experts.down_proj",), first[-1]),
        ]
    up = (
        ("mlp.gate_up_proj",)
        if config.fused_mlp
        else (*["mlp.gate_proj"] * config.gated, "mlp.up_proj")
    )
    rows = np.arange(config.intermediate_size) + config.intermediate_size * config.fused_mlp
    down = LayerGroup(
        ("mlp.down_proj",), up[-1] if config.gated else None, rows, is_last=not config.output_norms
    )
    return [*attention, LayerGroup(up, "post_attention_layernorm"), down]


@dataclasses.dataclass(frozen=True, eq=False)
class Architecture:
    """A family of decoders, for `register`.

    Attributes:
      model_type: as in `config.json`.
      config: reads that file. `Config.from_dict` with a known type, and then `but`, may serve.
      names: what checkpoints call a module, where that is not as in Llama. The keys are `layers`,
        `embed_tokens`, `embed_positions`, `norm`, `lm_head`, and paths in a block. An expert's
        name has `{}` for its number.
      block: makes a block, from the config, its number, and makers of linear layers and norms.
      groups: a block's linear layers, from the config and its number.
      transposed: whether a block's weights are stored as `[in, out]`.
      unused: the ends of the names of stored tensors that the config gives again.
      gguf: llama.cpp's name for it, if numfmt reads and writes such files.
      keys: the keys of `config.json` that `config` applies, beside the sizes that all families
        share. Any other is refused, unless it is known to change nothing. With None, `config`
        answers for every key itself.
    """

    model_type: str
    config: Callable[[Mapping[str, Any]], Config]
    names: Mapping[str, str] = dataclasses.field(default_factory=dict)
    block: Callable[..., Any] = Block
    groups: Callable[[Config, int], list[LayerGroup]] = usual_groups
    transposed: bool = False
    unused: tuple[str, ...] = ()
    gguf: str | None = None
    keys: tuple[str, ...] | None = None

    def read_config(self, given: Mapping[str, Any]) -> Config:
        """Read a parsed `config.json` of this family, and refuse what the family does not apply."""
        for name in given.get("architectures") or ():
            if not name.endswith(("ForCausalLM", "LMHeadModel")):
                raise ValueError(
                    f"the architecture {name} is not supported, "
                    f"only causal {self.model_type} models"
                )
        config = self.config({**given, _CHECKED_BY_CALLER: True})
        config = config.but(model_type=self.model_type)
        if self.keys is not None and _CHECKED_BY_CALLER not in given:
            check_keys(given, self.keys, config)
        return config
