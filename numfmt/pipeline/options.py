"""A job's options, checked and resolved once into one frozen value."""

import dataclasses
import math
from collections.abc import Sequence
from pathlib import Path

from numfmt.calibration import methods
from numfmt.calibration.methods import Method
from numfmt.calibration.protocol import Passes, needs_of
from numfmt.checkpoints.containers.folder import Source
from numfmt.checkpoints.conventions import ggml, own
from numfmt.checkpoints.selection import Targets
from numfmt.defaults import CALIBRATION_LENGTH, check_ranges
from numfmt.llm import Config
from numfmt.llm.calibration.network import check_fits
from numfmt.llm.stored import StoredModel
from numfmt.llm.text.corpus import Corpus
from numfmt.lossless.naming import Storage, get_storage
from numfmt.quant import Scheme, get_scheme
from numfmt.quant.scheme import SchemeLike, without_rule

Schemes = SchemeLike | Sequence[SchemeLike]
# What a budget chooses among under a named method, when no schemes are named.
_BUDGET_SCHEMES = "int4", "nvfp4", "int8"
_GGUF_BUDGET_SCHEMES = "q4_k", "q3_k", "q5_k", "q6_k"
# Under an effort the embedding and the head choose too, and they gain from a wider range.
_GGUF_EFFORT_SCHEMES = (*_GGUF_BUDGET_SCHEMES, "q2_k", "q8_0")


@dataclasses.dataclass(frozen=True)
class Options:
    """How to quantize a model, with every default filled in. `resolve` makes one.

    Attributes:
      targets: the schemes of the weights, the layers' inputs and the embeddings.
      method: the name of the method or the effort, for the report.
      passes: what calibration runs. They are empty for plain rounding.
      rotates: whether the caller asked for layers that rotate their inputs as they run.
      windows: how many windows to calibrate on.
      length: the tokens in each window.
      bits: with it, or with `max_kl`, each group of layers picks one of the schemes.
      counts_all: whether `bits` counts every parameter, and not only the blocks' weights.
      picks_tables: whether the embedding and the output head pick their schemes too.
    """

    targets: Targets
    method: str
    passes: Passes
    rotates: bool
    windows: int
    length: int
    bits: float | None
    max_kl: float | None
    counts_all: bool
    picks_tables: bool

    @property
    def has_budget(self) -> bool:
        return self.bits is not None or self.max_kl is not None

    @property
    def calibrates(self) -> bool:
        """Whether the model must be run to quantize it."""
        return bool(self.passes) or self.targets.static or self.has_budget or self.rotates

    def passes_for(self, tool: str) -> Passes:
        """Gives the passes for a result in this tool's convention."""
        if self.rotates or (self.targets.may_rotate and tool == own.NAME):
            return methods.rotating_online(self.passes)
        return self.passes


def resolve(
    config: Config | None,
    scheme: Schemes | None,
    *,
    gguf: bool = False,
    block: int | None = None,
    method: Method | None = None,
    effort: str | None = None,
    bits: float | None = None,
    max_kl: float | None = None,
    rotate: bool | None = None,
    activations: SchemeLike | None = None,
    embeddings: SchemeLike | None = None,
    static: bool = False,
    strength: float | None = None,
    windows: int | None = None,
    length: int | None = None,
) -> Options:
    """Check the options of `quantize_checkpoint`, and fill in their defaults.

    `config` is None for a model that cannot be run. `gguf` says whether the output is such a file.

    Raises:
      ValueError: if an option is out of range, or options do not go together.
    """
    check_ranges(windows=windows, length=length, bits=bits, block=block)
    budget_flag = _budget_flag(bits, max_kl)
    chosen = methods.chosen(method, effort, "standard" if config else "rtn")
    given = [] if scheme is None else listed(scheme)
    counts_all = budget_flag is not None and not given and methods.is_effort(chosen)

    schemes = _weight_schemes(given, block, budget_flag, counts_all)
    inputs, static = _input_scheme(activations, static, method, schemes[0])
    tables = optional_scheme(embeddings)
    if gguf:
        if inputs is not None or rotate:
            flag = "--activations" if inputs else "--rotate"
            raise ValueError(f"a GGUF file has no place for {flag}")
        if not given:
            names = _GGUF_EFFORT_SCHEMES if counts_all else _GGUF_BUDGET_SCHEMES
            schemes = [get_scheme(name) for name in names]
        for each in schemes:
            ggml.type_for(each)  # it raises for a scheme that GGUF lacks
    elif counts_all and tables is None:
        tables = get_scheme("int8")  # for those that pick none, such as learned positions

    targets = Targets(
        schemes=tuple(schemes),
        block_is_chosen=block is not None or any(map(_has_own_block, given)),
        activations=inputs,
        static=static,
        embeddings=tables,
        may_rotate=rotate is None and methods.is_effort(chosen),
        gguf=gguf,
    )
    longest = min(CALIBRATION_LENGTH, config.max_length) if config else CALIBRATION_LENGTH
    options = Options(
        targets=targets,
        method=methods.method_name(chosen),
        passes=methods.passes_of(chosen, inputs, strength),
        rotates=bool(rotate),
        windows=windows or methods.usual_windows(chosen),
        length=length or longest,
        bits=bits,
        max_kl=max_kl,
        counts_all=counts_all,
        picks_tables=counts_all and embeddings is None,
    )
    if config and options.calibrates:
        check_fits(config, options.windows, options.length, needs_of(options.passes))
    return options


def listed(schemes: Schemes) -> list[SchemeLike]:
    return [schemes] if isinstance(schemes, str | Scheme) else [*schemes]


def storages(schemes: Schemes, block: int | None = None) -> list[Storage]:
    """Gives each scheme or lossless layout once. `block` replaces each block that is a length."""
    check_ranges(block=block)
    found = [*dict.fromkeys(map(get_storage, listed(schemes)))]
    if not found:
        raise ValueError("give at least one scheme")
    if block is None:
        return found
    if not any(map(has_block_length, found)):
        names = ", ".join(each.name for each in found)
        raise ValueError(f"--block does not apply to {names}, only to schemes like int4")
    return [
        dataclasses.replace(each, block=block)
        if isinstance(each, Scheme) and has_block_length(each)
        else each
        for each in found
    ]


def has_block_length(storage: Storage) -> bool:
    return isinstance(storage, Scheme) and isinstance(storage.block, int)


def optional_scheme(scheme: SchemeLike | None) -> Scheme | None:
    return None if scheme is None else get_scheme(scheme)


def corpus_of(text: Source | None, field: str | None, model: StoredModel | None) -> Corpus | None:
    """Gives the text that `--text` and `--field` name. `model` has the chat template."""
    if text is None and field is not None:
        raise ValueError("--field needs --text")
    return None if text is None else Corpus(Path(text), field, model)


def _budget_flag(bits: float | None, max_kl: float | None) -> str | None:
    """Gives the flag, if any, that picks among schemes."""
    if max_kl is None:
        return None if bits is None else "--bits"
    if not 0 < max_kl < math.inf:
        raise ValueError(f"--max-kl is a number over 0, not {max_kl}")
    if bits is not None:
        raise ValueError("give --bits or --max-kl, not both")
    return "--max-kl"


def _weight_schemes(
    given: list[SchemeLike], block: int | None, budget_flag: str | None, counts_all: bool
) -> list[Scheme]:
    """Gives the one scheme of the weights, or those that a budget chooses among."""
    if not budget_flag and len(given) != 1:
        raise ValueError("give one --scheme, or --bits to choose among several")
    if budget_flag and len(given) == 1:
        raise ValueError(
            f"{budget_flag} chooses among schemes: give --scheme twice or more, or not at all"
        )
    if given:
        found = storages(given, block)
    elif counts_all:
        found = storages(methods.BUDGET_SCHEMES, block)
    else:  # only the first of these has a block that may vary
        found = storages(_BUDGET_SCHEMES[:1], block) + storages(_BUDGET_SCHEMES[1:])
    schemes = [each for each in found if isinstance(each, Scheme)]
    if len(schemes) < len(found):
        raise ValueError("nfmt compress writes lossless models")
    return schemes


def _has_own_block(scheme: SchemeLike) -> bool:
    """The standard INT4 block gives way to one that fits the model; any other is the caller's."""
    return isinstance(scheme, Scheme) and scheme.block != get_scheme("int4").block


def _input_scheme(
    given: SchemeLike | None, static: bool, method: Method | None, weights: Scheme
) -> tuple[Scheme | None, bool]:
    """Gives the scheme of the layers' inputs, and whether it takes a calibrated scale."""
    smooths = needs_of(methods.passes_of(method or [], None)).activations
    if given is None and smooths and without_rule(weights) in map(get_scheme, ("int8", "fp8")):
        given = without_rule(weights)
    if given is None:
        if static or smooths:
            raise ValueError(f"{'--static' if static else 'smoothquant'} needs --activations")
        return None, False
    scheme = get_scheme(given)
    if scheme.two_level or not static:  # servers expect a two-level scheme's tensor scale
        return scheme, scheme.two_level
    if scheme.block not in ("channel", "tensor") or scheme.scale_format is None:
        raise ValueError(f"--static is for int8 and fp8 activations, not {scheme.name}")
    return get_scheme(scheme, block="tensor"), True
