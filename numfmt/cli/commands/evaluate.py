"""`nfmt eval`."""

from typing import Annotated

import numfmt as nf
from numfmt.cli.options import (
    RUNNING,
    Compute,
    Dtype,
    Field,
    KvScheme,
    Length,
    Model,
    Text,
    Windows,
    option,
)
from numfmt.cli.output import JsonFile, protect, show
from numfmt.cli.progress import progress


def evaluate(
    model: Model,
    reference: Annotated[
        str | None, option("The model to measure KL from.", "MODEL", RUNNING)
    ] = None,
    kv: KvScheme = None,
    dtype: Compute = Dtype.float32,
    text: Text = None,
    field: Field = None,
    windows: Windows = 8,
    length: Length = 256,
    json_file: JsonFile = None,
) -> None:
    """Measure a model's perplexity, and its KL divergence from a reference.

    Example: nfmt eval ./tuned --reference HuggingFaceTB/SmolLM2-135M --text book.txt
    """
    protect([json_file], model, reference, text)
    with progress() as report:
        result = nf.evaluate_checkpoint(
            model,
            reference,
            dtype=dtype.value,
            kv=kv,
            text=text,
            field=field,
            windows=windows,
            length=length,
            progress=report,
        )
    show(result, json_file)
