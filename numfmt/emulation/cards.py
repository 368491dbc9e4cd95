"""The table of cards: what each one's matrix instructions take, and how they sum.

NVIDIA's rows follow Khattak and Mikaitis, "Accurate Models of NVIDIA Tensor Cores". The rows for
Blackwell's narrow formats and for AMD follow MMA-Sim (arXiv 2511.10909).
"""

from typing import Any, NamedTuple

from numfmt.emulation.inputs import Input
from numfmt.formats import Format, get_format
from numfmt.formats.registry import E2M1, E4M3, E8M0, FP16, FP32


class Instruction(NamedTuple):
    """One way in which a card multiplies.

    Attributes:
      inputs: it multiplies any one of these by any other, or by itself.
      results: the formats in which it can hold its total.
      accumulator: the fields of its `Accumulator`.
    """

    inputs: tuple[Input, ...]
    results: tuple[Format, ...]
    accumulator: dict[str, Any]


def _unscaled(names: str, *results: Format, **accumulator: Any) -> Instruction:
    inputs = tuple(Input(get_format(name)) for name in names.split())
    return Instruction(inputs, (FP32, *results), accumulator)


def _wide_formats(group: int, **accumulator: Any) -> list[Instruction]:
    """List an NVIDIA card's instructions for fp16, bf16 and tf32, which takes twice the room."""
    return [
        _unscaled("fp16", FP16, group=group, **accumulator),
        _unscaled("bf16", group=group, **accumulator),
        _unscaled("tf32", group=group // 2, **accumulator),
    ]


_NARROW = "e4m3 e5m2 e3m2 e2m3 e2m1"
_MX = tuple(Input(get_format(name), 32, E8M0) for name in _NARROW.split())
_FP4 = Input(E2M1, 32, E8M0), Input(E2M1, 16, E4M3), Input(E2M1, 16, E8M0)
_FP4_SUM = {"group": 64, "bits": 35, "method": "blockwise", "underflow": 13}

_AMPERE = _wide_formats(8, bits=24, underflow=6)
_ADA = [*_AMPERE, _unscaled("e4m3 e5m2", FP16, group=16, bits=13, underflow=6)]
_HOPPER = [*_wide_formats(16, bits=25), _unscaled("e4m3 e5m2", FP16, group=32, bits=13)]

# The first instruction that takes a pair of inputs is the one that runs.
CARDS: dict[str, list[Instruction]] = {
    "V100": [_unscaled("fp16", FP16, group=4, bits=23, underflow=5)],
    "A100": _AMPERE,
    "A2": _AMPERE,
    "Ada": _ADA,
    "L40S": _ADA,
    "H100": _HOPPER,
    "H200": _HOPPER,
    "B200": [
        *_wide_formats(16, bits=25),
        _unscaled(_NARROW, FP16, group=32, bits=25),
        *(Instruction((each,), (FP32,), _FP4_SUM) for each in _FP4),
        Instruction(_MX, (FP32,), {"group": 32, "bits": 25}),
    ],
    "MI250": [
        _unscaled("fp16", group=4, bits=23, method="pairwise"),
        _unscaled("bf16", group=4, bits=23, method="pairwise"),
    ],
    "MI300": [
        _unscaled("fp16", group=8, bits=24, method="two_stage"),
        _unscaled("bf16", group=8, bits=24, method="two_stage"),
        _unscaled("tf32", group=4, bits=24, method="two_stage"),
        _unscaled("e4m3fnuz e5m2fnuz", group=16, bits=24, method="interleaved"),
    ],
}


def card_named(name: str) -> str | None:
    """Return a card's name as the table spells it, or None if there is no such card."""
    return next((card for card in CARDS if card.lower() == name.lower()), None)


def instruction(card: str, a: Input, b: Input) -> Instruction:
    """Find the instruction with which a card multiplies `a` by `b`.

    Raises:
      ValueError: if there is none. The message lists what the card takes.
    """
    for each in CARDS[card]:
        if a in each.inputs and b in each.inputs:
            return each
    given = str(a) if a == b else f"{a} by {b}"
    taken = "; ".join(_listed(each.inputs) for each in CARDS[card])
    raise ValueError(f"{card} does not multiply {given}. It takes {taken}")


def _listed(inputs: tuple[Input, ...]) -> str:
    names = ", ".join(map(str, inputs))
    return names if len(inputs) == 1 else f"any pair of {names}"
