"""The schemes that each group of a checkpoint's weights may take, and their sizes."""

import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from numfmt.calibration.budget import spare_bytes
from numfmt.checkpoints.containers.safetensors_file import Entry
from numfmt.checkpoints.conventions import compressed_tensors, ggml, roles
from numfmt.checkpoints.selection import GGUF, Selection
from numfmt.llm.calibration.blocks import layer_groups
from numfmt.llm.calibration.tables import Key
from numfmt.llm.files.naming import EMBEDDING, HEAD, Naming
from numfmt.pipeline.options import Options
from numfmt.quant import Scheme, quantize


class Choices(NamedTuple):
    """What a budget chooses among. It picks a column for each row.

    Attributes:
      options: the schemes that each key may take.
      rows: the row of each key. Keys that must take one scheme share a row.
      key_sizes: the bytes, as `[keys, options]`.
      values: the number of values that the budget counts.
      other_bytes: what the counted tensors that have no key take.
      tables: the scheme of the embedding and of the output head, if they pick none.
    """

    options: dict[Key, list[Scheme]]
    rows: list[int]
    key_sizes: np.ndarray
    values: int
    other_bytes: int
    tables: dict[Key, Scheme]

    @property
    def sizes(self) -> np.ndarray:
        return self.by_row(self.key_sizes)

    def by_row(self, by_key: np.ndarray) -> np.ndarray:
        """Sums `[keys, options]` to `[rows, options]`."""
        totals = np.zeros((max(self.rows) + 1, by_key.shape[1]), by_key.dtype)
        np.add.at(totals, self.rows, by_key)
        return totals

    def chosen(self, columns: list[int]) -> dict[Key, Scheme]:
        """Gives each key's scheme and each table's, from a column for each row."""
        keys = zip(self.options.items(), self.rows, strict=True)
        return self.tables | {key: schemes[columns[row]] for (key, schemes), row in keys}

    def budget(self, bits: float) -> float:
        """The bytes that the keys may take."""
        schemes = (scheme for row in self.options.values() for scheme in row)
        return spare_bytes(bits, self.values, self.other_bytes, self.sizes, schemes, "--bits ")


def choices_of(selection: Selection, naming: Naming, options: Options) -> Choices:
    """Gives what each group of a checkpoint's weights may take, and what that costs in bytes."""
    entries = selection.checkpoint.entries
    groups = _groups(selection, naming)
    schemes: dict[Key, list[Scheme]] = {}
    shapes = {}  # as `[out, in]`
    for key, names in groups.items():
        schemes[key] = [selection.scheme_for(names[0], each) for each in selection.schemes]
        for name in names:
            shape = entries[name].shape
            shapes[name] = shape if selection.axis == 1 else shape[::-1]

    tables: dict[Key, Scheme] = {}
    for table, names in _stored_tables(selection, naming).items():
        if not options.picks_tables:
            tables[table] = selection.embeddings[names[0]]
            continue
        width = entries[names[0]].shape[1]
        groups[table] = names
        schemes[table] = [
            ggml.fitted(each, width) if selection.tool == GGUF else each
            for each in selection.schemes
        ]
        shapes |= {name: entries[name].shape for name in names}

    sizes = [
        [sum(_stored_bytes(shapes[name], scheme) for name in names) for scheme in schemes[key]]
        for key, names in groups.items()
    ]
    others = []
    if options.counts_all:
        others = [e for name, e in entries.items() if name not in shapes and naming.is_used(name)]
    other_bytes = sum(_other_bytes(entry, selection) for entry in others)
    values = sum(map(math.prod, [*shapes.values(), *(entry.shape for entry in others)]))
    return Choices(schemes, _rows(selection, groups), np.array(sizes), values, other_bytes, tables)


@functools.cache
def _stored_bytes(shape: tuple[int, ...], scheme: Scheme) -> int:
    return jax.eval_shape(lambda: quantize(jnp.zeros(shape), scheme)).nbytes


def _other_bytes(entry: Entry, selection: Selection) -> int:
    """Gives the written size of a tensor that picks no scheme."""
    if entry.name in selection.embeddings:
        return _stored_bytes(entry.shape, selection.embeddings[entry.name])
    if selection.tool == GGUF and entry.dtype != "F32":  # GGUF widens 16-bit norms to float32
        return 2 * entry.size
    return entry.size


def _stored_tables(selection: Selection, naming: Naming) -> dict[str, list[str]]:
    """Gives the stored names of each table that is quantized. A tied one may have two."""
    embedding = naming.stored(None, EMBEDDING)
    head = naming.stored(None, HEAD)
    tied = naming.config.tie_word_embeddings
    every = {EMBEDDING: embedding + head} if tied else {EMBEDDING: embedding, HEAD: head}
    found = {own: [n for n in names if n in selection.embeddings] for own, names in every.items()}
    return {own: names for own, names in found.items() if names}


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
    """Gives the stored names of the weights in each group of layers that is to be quantized."""
    chosen = set(selection.weights)
    every: dict[Key, list[str]] = {
        (index, number): [stored for name in group.weights for stored in naming.stored(index, name)]
        for index in range(naming.config.num_hidden_layers)
        for number, group in enumerate(layer_groups(naming.config, index))
    }
    groups = {key: names for key, names in every.items() if chosen.issuperset(names)}
    if not groups:
        raise ValueError(
            f"{selection.checkpoint.source} lacks its layers' weights, such as {every[0, 0][0]}"
        )
    return groups
