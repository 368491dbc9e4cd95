"""`nfmt compare`."""

from typing import Annotated

import numfmt as nf
from numfmt.cli.options import (
    CALIBRATION,
    SCHEMES,
    Activations,
    Block,
    Compute,
    Dtype,
    Effort,
    Embeddings,
    Field,
    Length,
    Method,
    Model,
    Text,
    Windows,
    listed,
    option,
)
from numfmt.cli.output import JsonFile, protect, write_json
from numfmt.cli.plot import PlotFile, plot_kl_against_size
from numfmt.cli.progress import progress
from numfmt.defaults import (
    COMPARED_SCHEMES,
    MODEL,
)


def compare(
    model: Model = MODEL,
    scheme: Annotated[
        list[str] | None,
        listed(
            "One or several. An element format, such as e2m2, gets a bf16 scale per 32. "
            f"Default: {', '.join(COMPARED_SCHEMES)}.",
            "SCHEME",
            SCHEMES,
        ),
    ] = None,
    block: Block = None,
    activations: Activations = None,
    accumulator: Annotated[
        str | None,
        option("Sum as a card does, such as H100; or in a format, such as fp16.", "CARD", SCHEMES),
    ] = None,
    embeddings: Embeddings = None,
    beside: Annotated[
        list[str] | None,
        option("A stored copy to score too, such as another tool's.", "MODEL", SCHEMES),
    ] = None,
    effort: Annotated[
        Effort | None,
        option("quick, standard or best, as in nfmt quantize.", "EFFORT", CALIBRATION),
    ] = None,
    method: Annotated[
        Method,
        option(
            "rtn, gptq, awq, smoothquant or auto, in place of an effort.", "METHOD", CALIBRATION
        ),
    ] = Method.rtn,
    text: Text = None,
    field: Field = None,
    windows: Windows = 8,
    length: Length = 256,
    dtype: Compute = Dtype.float32,
    json_file: JsonFile = None,
    plot: PlotFile = None,
) -> None:
    """Show what each scheme would save and cost on a model, and how fast it decodes here.

    Example: nfmt compare --scheme int4,nvfp4 --plot kl.png
    """
    protect([json_file, plot], model, text, *beside or ())
    with progress() as report:
        result = nf.compare(
            model,
            scheme or COMPARED_SCHEMES,
            method=method.value,
            effort=effort and effort.value,
            beside=beside or (),
            plain=plot is not None,
            dtype=dtype.value,
            block=block,
            embeddings=embeddings,
            activations=activations,
            accumulator=accumulator,
            text=text,
            field=field,
            windows=windows,
            length=length,
            progress=report,
        )
    print(result)
    rows = {"original": result.original, "rows": result, "others": result.others}
    write_json(json_file, result.setting | rows)
    if plot is not None and result.setting.not_scored:
        raise ValueError("there is no KL to plot")
    if plot is not None:
        plot_kl_against_size(plot, result.setting, result.original, result, result.others)
