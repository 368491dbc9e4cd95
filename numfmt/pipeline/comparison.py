"""The table that comparing schemes ends with."""

import dataclasses
import math
from collections.abc import Sequence

from numfmt.llm import Score
from numfmt.lossless.naming import Storage
from numfmt.pipeline import scoring
from numfmt.pipeline.in_memory import Footprint
from numfmt.quant import Scheme
from numfmt.quant.scheme import block_text
from numfmt.reporting import Parts, Record, Rows, Table, number

_WORST_SHOWN = 3
_NO_SCORE = dict.fromkeys(field.name for field in dataclasses.fields(Score))


class Comparison(Rows):
    """A row for each scheme. `original` is the model's own row; `setting` says what was scored.

    `others` has the size and scores of each model that was scored beside them.
    """

    def __init__(
        self, rows: list[Record], original: Record, setting: Record, others: Sequence[Record] = ()
    ) -> None:
        super().__init__(rows)
        self.original = original
        self.setting = setting
        self.others = [*others]

    def _parts(self) -> Parts:
        setting = self.setting
        yield from (
            [f"Model: {setting.model}"] if setting.not_scored else scoring.setting_text(setting)
        )
        if setting.method != "rtn":
            yield f"Method: {setting.method}, calibrated on other windows"
        for part in "embeddings", "activations", "accumulator":
            if setting[part]:
                yield f"{part.capitalize()}: {setting[part]}, in every row but the original"
        headers = ["Scheme", "Block", "Bits", "Size MB", "SQNR dB", "KL ± s.e.", "Perplexity"]
        headers += ["Top-1", "Tokens/s", "Back end"]
        yield Table(headers, map(self._cells, [self.original, *self]))
        yield f"Bits and SQNR cover the {setting.layers} quantized layers; size is the model's."
        if setting.not_scored:
            yield f"There is no KL or speed, as the model cannot be run: {setting.not_scored}."
        else:
            backend = f"{setting.backend}: {setting.backend_reason}"
            yield f"Tokens/s is decoding at batch 1. Back end {backend}."
        if self.others:
            cells = (
                [row.name, number(row.model_bytes / 1e6, ".1f"), scoring.kl_text(row)]
                for row in self.others
            )
            yield Table(["Beside them", "Size MB", "KL ± s.e."], cells)
        if any(math.isnan(row.sqnr_db) for row in self):  # rescaled weights have none
            return
        yield "Worst layers, by SQNR in dB:"
        for row in self:
            worst = [f"{w.layer.removeprefix('layers/')} {w.sqnr_db:.1f}" for w in row.worst_layers]
            yield f"  {row.scheme:<10} {', '.join(worst) or 'none: every layer is exact'}"

    def _cells(self, row: Record) -> list[str]:
        return [
            row.scheme,
            block_text(row.block) if row.block else "-",
            number(row.bits_per_weight, ".2f"),
            number(row.model_bytes / 1e6, ".1f"),
            number(row.sqnr_db if math.isfinite(row.sqnr_db) else None, ".1f"),
            "-" if row is self.original or row.kl is None else scoring.kl_text(row),
            number(row.perplexity, ".3f"),
            number(row.top1_agreement, ".1%"),
            number(row.decode_tokens_per_second, ".0f"),
            row.backend or "-",
        ]


def row_of(
    storage: Storage | None,
    footprint: Footprint,
    score: Score | None = None,
    backend: str | None = None,
    tokens_per_second: float | None = None,
) -> Record:
    """Gives the row of a scheme, or with None, of the original."""
    has_blocks = isinstance(storage, Scheme) and storage.scale_format is not None
    errors = [(layer.sqnr_db, name) for name, layer in footprint.layers.items()]
    worst = sorted(each for each in errors if math.isfinite(each[0]))[:_WORST_SHOWN]
    return Record(
        scheme="original" if storage is None else storage.name,
        block=getattr(storage, "block", None) if has_blocks else None,
        bits_per_weight=footprint.bits_per_weight,
        model_bytes=footprint.model_bytes,
        sqnr_db=footprint.sqnr_db,
        **(_NO_SCORE if score is None else dataclasses.asdict(score)),
        worst_layers=[Record(layer=name, sqnr_db=db) for db, name in worst],
        backend=backend,
        decode_tokens_per_second=tokens_per_second,
    )
