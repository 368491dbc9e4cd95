"""`nfmt tune`."""

import numfmt as nf
from numfmt.cli.output import JsonFile, show
from numfmt.cli.progress import progress


def tune(json_file: JsonFile = None) -> None:
    """Check and time the kernels on this GPU, and enable those that beat XLA.

    Example: nfmt tune
    """
    with progress() as report:
        result = nf.autotune.tune(progress=report)
    show(result, json_file)
