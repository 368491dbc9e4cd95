"""What each file in this folder gives: a tool's ways to store a weight, and its config's rules."""

import dataclasses
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from numfmt.checkpoints.containers.safetensors_file import Entry
from numfmt.checkpoints.layouts.layout import Layout
from numfmt.checkpoints.layouts.packing import Packing
from numfmt.formats import Format
from numfmt.quant import QArray, Scheme, get_scheme
from numfmt.quant.scheme import Block

Json = Mapping[str, Any]
PLAIN = {"codes": "weight", "scale": "weight_scale"}
WORDS_ACROSS_OUTPUTS = Packing("words", along="outputs", transposed=True)
_SCHEME_FIELDS = "element", "block", "scale_format", "symmetric", "two_level"


class Convention(NamedTuple):
    """A weight named `stem + "weight"` is stored as the tensors `stem + suffix`.

    Attributes:
      tool: the config's `quant_method`.
      variant: what else the config or metadata must say, if the tensors alone do not tell.
      layout: its block, and the type of a scale of 16 or 32 bits, are the file's to choose.
      dtype: of the codes.
      parts: each role's suffix. The codes come first.
      optional: the roles that may be absent.
      self_evident: whether the names and types prove the convention, with no config.
      flat: whether the codes' buffer shows neither the matrix's shape nor, by its type, the codes'.
      converted: applied to each weight that is read.
      streamed: the element, if it is not of 4 or 8 bits. The codes are then as `bit_streams` has
        them, and `layout` gives only the rest of the scheme.
    """

    tool: str
    variant: str | None
    layout: Layout
    dtype: str
    parts: Mapping[str, str]
    optional: tuple[str, ...] = ()
    self_evident: bool = False
    flat: bool = False
    converted: Callable[[QArray], QArray] = lambda q: q
    streamed: Format | None = None

    @property
    def bits(self) -> int:
        return self.layout.bits if self.streamed is None else self.streamed.bits

    @property
    def name(self) -> str:
        return " ".join(filter(None, [self.tool, self.variant]))


class Module(NamedTuple):
    """A layer whose weight is stored quantized, and the checkpoint that holds it."""

    name: str
    entries: Mapping[str, Entry]
    metadata: Mapping[str, str]

    def stored(self, suffix: str) -> Entry | None:
        return self.entries.get(f"{self.name}.{suffix}")


class Declared(NamedTuple):
    """What a config says of one weight; None wherever it is silent.

    Attributes:
      needs: the optional roles that must be there.
      static: whether the activations take their scale, or their tensor scale, from the checkpoint.
      obstacle: why the layer cannot run as the config says, though its weight can be read.
    """

    variant: str | None = None
    bits: int | None = None
    block: Block | None = None
    needs: tuple[str, ...] = ()
    activations: Scheme | None = None
    static: bool = False
    obstacle: str | None = None


class Tool(NamedTuple):
    """A writer of checkpoints. Its functions refuse, by name, each setting that they cannot honour.

    Attributes:
      name: the config's `quant_method`.
      conventions: where several fit a weight's tensors, the first wins.
      declared: reads the config for one module.
      settings: every key of the writer's config, with spaces between. Those that no function reads
        say only how the weights were chosen, or which kernel should run them. Any other key
        is refused, unless it is off.
      chosen_by: the settings that pick among the conventions.
      check: refuses what would make any tensor be misread.
      cache_format: refuses what a model cannot run with, and gives the format of its KV cache.
      side_file: where older exports keep the settings.
    """

    name: str
    conventions: Sequence[Convention]
    declared: Callable[[Json, Module], Declared]
    settings: str
    chosen_by: str = "quant_method"
    check: Callable[[Json], None] = lambda _: None
    cache_format: Callable[[Json], Format | None] = lambda _: None
    side_file: str | None = None


def layout_of(scheme: str, *packing: Packing, **fields: Any) -> Layout:
    of_scheme = {key: fields.pop(key) for key in _SCHEME_FIELDS if key in fields}
    return Layout(get_scheme(scheme, **of_scheme), *packing, **fields)


def with_scheme(layout: Layout, **fields: Any) -> Layout:
    return dataclasses.replace(layout, scheme=get_scheme(layout.scheme, **fields))


def setting(config: Json, key: str, *supported: Any) -> Any:
    """Its value, in lower case. The first of `supported` is the writer's default."""
    value = supported[0] if config.get(key) is None else config[key]
    value = value.lower() if isinstance(value, str) else value
    if value not in supported:
        shown = "" if isinstance(value, dict | list) else f"={value!r}"
        raise ValueError(f"the setting {key}{shown} is not supported")
    return value


def refuse(config: Json, *keys: str) -> None:
    """Settings that are supported only when they are off."""
    for key in keys:
        setting(config, key, None, False, {}, [])


def refuse_unknown(config: Json, known: str) -> None:
    """Refuses any setting that is on and is not among `known`, which has spaces between keys."""
    if unknown := [key for key, value in config.items() if value and key not in known.split()]:
        raise ValueError(
            f"numfmt does not know the setting {unknown[0]}, which may change the values"
        )


def matches(pattern: str, name: str, key: str) -> bool:
    try:
        return re.match(pattern, name) is not None
    except re.error as error:
        raise ValueError(f"{key} has the pattern {pattern!r}, which is not valid") from error


def left_out(key: str) -> ValueError:
    return ValueError(f"it is stored quantized, but the config leaves it out, by its {key}")


def check_converted(config: Json, module: str, keys: Iterable[str]) -> None:
    """By transformers' rule: a pattern for the start of the path, or the path's end."""
    for key in keys:
        for each in config.get(key) or ():
            if module.endswith(each) or matches(rf"(?:{each})(?:(?<=\.)|\.|$)", module, key):
                raise left_out(key)
