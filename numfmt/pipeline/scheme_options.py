"""From the options of `quantize_checkpoint` to the schemes that weights and inputs may take."""

import math
from typing import Any

from numfmt import defaults
from numfmt.calibration.methods import BUDGET_SCHEMES, Method, passes_of
from numfmt.calibration.protocol import needs_of
from numfmt.checkpoints.conventions import ggml
from numfmt.lossless.naming import Lossless
from numfmt.pipeline import options
from numfmt.quant import Scheme, get_scheme
from numfmt.quant.scheme import SchemeLike, without_rule

_BUDGET_SCHEMES = ["int4", "nvfp4", "int8"]
_GGUF_BUDGET_SCHEMES = ["q4_k", "q3_k", "q5_k", "q6_k"]
# When the embedding and the head are counted, and so quantized.
_GGUF_WHOLE_SCHEMES = [*_GGUF_BUDGET_SCHEMES, "q2_k", "q8_0"]


def picking_option(bits: float | None, max_kl: float | None) -> str | None:
    """The option, if any, that picks among schemes."""
    defaults.check_range("--bits", bits, 0, 64)
    if max_kl is not None and not 0 < max_kl < math.inf:
        raise ValueError(f"--max-kl is a number over 0, not {max_kl}")
    if bits is not None and max_kl is not None:
        raise ValueError("give --bits or --max-kl, not both")
    return "--bits" if bits is not None else "--max-kl" if max_kl is not None else None


def weight_schemes(
    given: list[SchemeLike], block: int | None, picks: str | None, whole: bool
) -> list[Any]:
    if not picks and len(given) != 1:
        raise ValueError("give one --scheme, or --bits to choose among several")
    if picks and len(given) == 1:
        raise ValueError(
            f"{picks} chooses among schemes: give --scheme twice or more, or not at all"
        )
    if whole:
        return options.storages(BUDGET_SCHEMES, block)
    if not given and block is not None:  # the only one of them whose block may vary
        return [*options.storages("int4", block), *options.storages(_BUDGET_SCHEMES[1:])]
    schemes = options.storages(given or _BUDGET_SCHEMES, block)
    if any(isinstance(each, Lossless) for each in schemes):
        raise ValueError("nfmt compress writes lossless models")
    return schemes


def for_gguf(
    schemes: list[Scheme], given: list, inputs: Scheme | None, whole: bool, rotate: bool | None
) -> list[Scheme]:
    if inputs is not None or rotate:
        raise ValueError(
            f"a GGUF file has no place for {'--activations' if inputs else '--rotate'}"
        )
    if not given:
        schemes = [*map(get_scheme, _GGUF_WHOLE_SCHEMES if whole else _GGUF_BUDGET_SCHEMES)]
    for scheme in schemes:
        ggml.type_for(scheme)
    return schemes


def has_own_block(scheme: SchemeLike) -> bool:
    """The standard INT4 block gives way to one that fits the model; any other is the caller's."""
    return isinstance(scheme, Scheme) and scheme.block != get_scheme("int4").block


def input_scheme(
    given: SchemeLike | None, static: bool, method: Method | None, weights: Scheme
) -> tuple[Scheme | None, bool]:
    """The activations' scheme, and whether it takes a calibrated scale."""
    smooths = needs_of(passes_of(method or [], None)).activations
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
