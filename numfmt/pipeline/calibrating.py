"""The calibration of a decoder under a job's options. Writing and comparing both use it."""

import functools
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from numfmt.calibration import budget
from numfmt.calibration.engine import Calibration, ends_in, result_in
from numfmt.calibration.network import Precisions, Tensors
from numfmt.calibration.results import BlockResult, Store
from numfmt.checkpoints.conventions import own
from numfmt.llm import Decoder
from numfmt.llm.calibration import tables
from numfmt.llm.calibration.network import LanguageModel, own_samples
from numfmt.llm.calibration.student import Params
from numfmt.llm.calibration.tables import Key
from numfmt.pipeline.choices import Choices
from numfmt.pipeline.options import Options
from numfmt.pipeline.scoring import HeldOut
from numfmt.quant import Scheme
from numfmt.reporting import Stage

SAMPLES = "tokens"  # the store's name for the windows that the model wrote itself


class Calibrated(NamedTuple):
    """A calibrated decoder, whose tensors are read from a store a block at a time.

    Attributes:
      store: holds each block's result, and the tables'.
      tuned: what distillation made of the parameters, if it ran.
      held_out_kl: the KL divergence at each check of the distillation.
      resumed_blocks: how many blocks an interrupted run had already finished.
    """

    store: Store
    tuned: Params | None
    held_out_kl: list[float]
    resumed_blocks: int

    def block(self, index: int) -> BlockResult:
        """Gives a block's figures, with its final tensors."""
        result = result_in(self.store, index)
        if self.tuned is not None:
            result.tensors = self.tuned.blocks[index]
        return result

    def tables(self) -> Tensors:
        """Gives the embedding and the output head, as far as calibration rounded them."""
        return ends_in(self.store)


class Calibrator:
    """Calibrates one dense decoder. What does not depend on the schemes is found once.

    Args:
      model: the decoder.
      options: the job's.
      tool: the convention of the result, which says what may be rotated.
      tokens: the windows to calibrate on, or None for the model's own samples.
      store: keeps finished work.
      stage: reports progress.
    """

    def __init__(
        self,
        model: Decoder,
        options: Options,
        tool: str,
        tokens: np.ndarray | None,
        store: Store,
        stage: Stage,
    ) -> None:
        if tokens is None:
            sample = functools.partial(own_samples, model, options.windows, options.length, stage)
            tokens = store.array(SAMPLES, sample)
        self._options = options
        self._tool = tool
        self._network = LanguageModel(model, tokens, store, stage, rotates_experts=tool == own.NAME)
        self._engine = Calibration(self._network, options.passes_for(tool), store, stage)

    def run(self, schemes: Mapping[Key, Scheme]) -> Calibrated:
        """Calibrate each group of layers, and each table, that has a scheme here."""
        engine = self._engine
        targets = self._options.targets
        of_groups = {key: each for key, each in schemes.items() if not isinstance(key, str)}
        of_tables = {key: each for key, each in schemes.items() if isinstance(key, str)}
        precisions = Precisions(of_groups, targets.activations, targets.static)
        store = engine.store.under(engine.passes, self._tool, targets, [*schemes.items()])
        resumed_blocks = engine.finished_blocks(store)

        engine.prepare()
        advance = engine.stage("Calibrating", len(self._network.blocks))
        finish = functools.partial(tables.calibrated_tables, engine, of_tables)
        for _ in engine.blocks(precisions, store, finish=finish):
            advance()
        tuned = engine.tuned(precisions, store)
        if tuned is None:
            return Calibrated(store, None, [], resumed_blocks)
        return Calibrated(store, tuned.params, [*tuned.losses], resumed_blocks)

    def run_within_bits(self, choices: Choices, bits: float) -> Calibrated:
        """Calibrate with the schemes that have the least estimated KL divergence at this size."""
        columns = budget.cheapest_within(self._costs(choices), choices.sizes, choices.budget(bits))
        return self.run(choices.chosen(columns))

    def run_within_kl(self, choices: Choices, max_kl: float, held_out: HeldOut) -> Calibrated:
        """Calibrate a few times, for the smallest model whose measured KL divergence is within."""
        costs = self._costs(choices)
        examples = self._network.examples(held_out.windows(self._network.model))

        def measured_kl(columns: list[int]) -> float:
            calibrated = self.run(choices.chosen(columns))
            results = [*self._engine.results(calibrated.store)]
            activations = self._options.targets.activations
            student = self._network.student(results, calibrated.tables(), activations)
            return student.loss(calibrated.tuned or student.params, examples)

        columns = budget.measured_within(costs, choices.sizes, max_kl, measured_kl)
        # This run only reads what its try has kept, which is no resumption.
        return self.run(choices.chosen(columns))._replace(resumed_blocks=0)

    def _costs(self, choices: Choices) -> np.ndarray:
        """Gives the estimated KL divergence of each choice, as `[rows, options]`."""
        store = self._engine.store.under(self._engine.passes, [*choices.options.items()])
        estimate = functools.partial(tables.estimated_kl, self._engine, choices.options)
        return choices.by_row(store.array("costs", estimate))
