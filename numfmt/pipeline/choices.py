"""The schemes that each group of a checkpoint's weights may take, and their sizes."""

import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from numfmt.calibration.budget import spare_bytes
from numfmt.checkpoints.conventions import compressed_tensors, ggml, roles
from numfmt.checkpoints.selection import GGUF, Selection
from numfmt.llm.calibration.blocks import layer_groups
from numfmt.llm.calibration.tables import Key
from numfmt.llm.files.naming import EMBEDDING, HEAD, Naming
from numfmt.quant import Scheme, quantize


class Choices(NamedTuple):
    """What a budget chooses among. It picks a column for each row.

    Attributes:
      options: the schemes that each key may take.
      rows: the row of each key. Keys that must take one scheme share a row.
      key_sizes: the bytes, as `[keys, options]`.
      values: the number of values that the budget counts.
      other_bytes: what the counted tensors that have no key take.
    """

    options: dict[Key, list[Scheme]]
    rows: list[int]
    key_sizes: np.ndarray
    values: int
    other_bytes: int

    @property
    def sizes(self) -> np.ndarray:
        return self.by_row(self.key_sizes)

    def by_row(self, by_key: np.ndarray) -> np.ndarray:
        """Sums `[keys, options]` to `[rows, options]`."""
        totals = np.zeros((max(self.rows) + 1, by_key.shape[1]), by_key.dtype)
        np.add.at(totals, self.rows, by_key)
        return totals

    def chosen(self, columns: list[int]) -> dict[Key, Scheme]:
        """Gives each key's scheme, from a column for each row."""
        keys = zip(self.options.items(), self.rows, strict=True)
        return {key: schemes[columns[row]] for (key, schemes), row in keys}

    def budget(self, bits: float) -> float:
        """The bytes that the keys may take."""
        schemes = (scheme for row in self.options.values() for scheme in row)
        return spare_bytes(bits, self.values, self.other_bytes, self.sizes, schemes, "--bits ")


@functools.cache
def stored_bytes(shape: tuple[int, ...], scheme: Scheme) -> int:
    return jax.eval_shape(lambda: quantize(jnp.zeros(shape), scheme)).nbytes


def stored_tables(selection: Selection, naming: Naming) -> dict[str, list[str]]:
    """By own name, those that are quantized. A tied table may be stored under both names."""
    embedding, head = (naming.stored(None, name) for name in (EMBEDDING, HEAD))
    tied = naming.config.tie_word_embeddings
    every = {EMBEDDING: embedding + head} if tied else {EMBEDDING: embedding, HEAD: head}
    found = {own: [n for n in names if n in selection.embeddings] for own, names in every.items()}
    return {own: names for own, names in found.items() if names}


def choices_of(selection: Selection, naming: Naming, whole: bool, picks_tables: bool) -> Choices:
    """With `whole`, every parameter is counted, and not only the blocks' weights."""
    entries, groups = selection.checkpoint.entries, _groups(selection, naming)
    options: dict[Key, list[Scheme]] = {
        key: [selection.scheme_for(names[0], scheme) for scheme in selection.schemes]
        for key, names in groups.items()
    }
    shapes = {n: entries[n].shape[:: 2 * selection.axis - 1] for g in groups.values() for n in g}
    for own, names in stored_tables(selection, naming).items() if picks_tables else ():
        width, groups[own] = entries[names[0]].shape[1], names
        options[own] = [
            ggml.fitted(s, width) if selection.tool == GGUF else s for s in selection.schemes
        ]
        shapes |= {name: entries[name].shape for name in names}
    sizes = [
        [sum(stored_bytes(shapes[name], scheme) for name in names) for scheme in options[key]]
        for key, names in groups.items()
    ]
    others = [e for n, e in entries.items() if whole and n not in shapes and naming.is_used(n)]
    other_bytes = sum(
        stored_bytes(e.shape, selection.embeddings[e.name])
        if e.name in selection.embeddings
        else e.size
        * (2 if selection.tool == GGUF and e.dtype != "F32" else 1)  # norms are F32 there
        for e in others
    )
    values = sum(map(math.prod, [*shapes.values(), *(e.shape for e in others)]))
    return Choices(options, _rows(selection, groups), np.array(sizes), values, other_bytes)


def _rows(selection: Selection, groups: dict[Key, list[str]]) -> list[int]:
    """vLLM runs a block's experts in one kernel, so in a folder for it they share a row."""
    is_for_servers = selection.tool == compressed_tensors.NAME
    owners = [
        names[0].partition(".experts.")[0] if is_for_servers and roles.is_expert(names[0]) else key
        for key, names in groups.items()
    ]
    numbers = {owner: number for number, owner in enumerate(dict.fromkeys(owners))}
    return [numbers[owner] for owner in owners]


def _groups(selection: Selection, naming: Naming) -> dict[Key, list[str]]:
    """The stored weights of each."""
    chosen = set(selection.weights)
    every: dict[Key, list[str]] = {
        (index, number): [stored for name in group.weights for stored in naming.stored(index, name)]
        for index in range(naming.config.num_hidden_layers)
        for number, group in enumerate(layer_groups(naming.config, index))
    }
    if not (groups := {key: names for key, names in every.items() if chosen.issuperset(names)}):
        raise ValueError(
            f"{selection.checkpoint.source} lacks its layers' weights, such as {every[0, 0][0]}"
        )
    return groups
