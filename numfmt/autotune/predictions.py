"""The model of a GPU's tensor cores, from which each kernel predicts its bits."""

import functools

from numfmt import emulation
from numfmt.ops.gpu.kernel import CardProduct

# Results have been recorded on these. No card of the other architectures has been measured.
_CARDS = {80: "A100", 86: "A2", 89: "Ada", 90: "H100", 100: "B200"}


def product_on(architecture: int) -> CardProduct | None:
    """Return the product of one accumulator on an architecture, or None if there is no model."""
    card = _CARDS.get(architecture)
    return None if card is None else functools.partial(emulation.matmul, accumulator=card)
