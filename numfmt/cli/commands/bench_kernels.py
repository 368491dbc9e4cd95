"""`nfmt bench kernels`."""

import numfmt as nf
from numfmt.cli.output import JsonFile, show
from numfmt.cli.progress import progress


def kernels(json_file: JsonFile = None) -> None:
    """Compile the weight-only kernels for Hopper and count their instructions; needs no GPU.

    Example: nfmt bench kernels
    """
    with progress() as report:
        result = nf.bench.count_instructions(progress=report)
    show(result, json_file)
