"""`nfmt eval`."""

from typing import Annotated

import typer

import numfmt as nf
from numfmt.cli.options import (
    Compute,
    Dtype,
    Field,
    KvScheme,
    Length,
    Model,
    Text,
    Windows,
)
from numfmt.cli.output import JsonFile, protect, show
from numfmt.cli.progress import progress


def evaluate(
    model: Model,
    reference: Annotated[
        str | None, typer.Option(metavar="MODEL", help="The model to measure KL from.")
    ] = None,
    kv: KvScheme = None,
    text: Text = None,
    field: Field = None,
    windows: Windows = 8,
    length: Length = 256,
    dtype: Compute = Dtype.float32,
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
