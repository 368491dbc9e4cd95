"""What a checkpoint calls each of a decoder's tensors."""

from collections.abc import Collection
from typing import Any

from numfmt.llm.config import Config
from numfmt.llm.models import ARCHITECTURES

_ENDS = {
    "layers": "model.layers",
    "embed_tokens": "model.embed_tokens",
    "embed_positions": "model.embed_positions",
    "norm": "model.norm",
    "lm_head": "lm_head",
}
HEAD, EMBEDDING = "lm_head.weight", "embed_tokens.weight"


def own_name(path: tuple[Any, ...]) -> str:
    """Of the variable at this path in a block, or in the rest of the model."""
    return ".".join([*map(str, path[:-1]), "bias" if path[-1] == "bias" else "weight"])


def block_number(stored: str, layers: str, config: Config) -> int | None:
    """Of the block that holds this tensor, where blocks are numbered under `layers`."""
    number = stored.removeprefix(f"{layers}.").partition(".")[0]
    return int(number) if number.isdecimal() and int(number) < config.num_hidden_layers else None


class Naming:
    def __init__(self, config: Config, stored: Collection[str]) -> None:
        self.config, self.architecture = config, ARCHITECTURES[config.model_type]
        self.names = _ENDS | dict(self.architecture.names)
        root = self.names["layers"].partition(".")[0] + "."
        if not any(name.startswith(root) for name in stored):  # saved without its head
            self.names |= {key: self.names[key].removeprefix(root) for key in _ENDS}
        if HEAD in stored:
            self.names["lm_head"] = "lm_head"

    def prefix(self, block: int) -> str:
        return f"{self.names['layers']}.{block}."

    def block_of(self, stored: str) -> int | None:
        return block_number(stored, self.names["layers"], self.config)

    def stored(self, block: int | None, name: str) -> list[str]:
        """One name; or for a stack of experts, one for each."""
        module, _, kind = name.rpartition(".")
        pattern = (
            "" if block is None else self.prefix(block)
        ) + f"{self.names.get(module, module)}.{kind}"
        experts = self.config.experts if "{}" in pattern else None
        return [pattern.format(index) for index in range(experts.count)] if experts else [pattern]

    def is_used(self, stored: str) -> bool:
        return not stored.endswith(("rotary_emb.inv_freq", *self.architecture.unused))
