"""`nfmt tune`."""

import sys

from numfmt.cli.output import JsonFile, number, print_table, say, write_json
from numfmt.cli.progress import progress


def tune(json_file: JsonFile = None) -> None:
    """Check and time the kernels on this GPU, and admit those that beat XLA.

    Example: nfmt tune
    """
    from numfmt.bench import tuning
    from numfmt.ops import admission

    with progress() as stage:
        record = tuning.tune(stage)
    print_table(
        ["Kernel", "Weight", "Rows", "Kernel µs", "XLA µs", "Admitted"],
        (
            [
                case["kernel"],
                "{inputs}x{outputs}".format(**case),
                str(case["rows"]),
                number(case["kernel_us"], ".1f"),
                number(case["xla_us"], ".1f"),
                "yes" if case["admitted"] else "no",
            ]
            for case in record["cases"]
        ),
    )
    for failure in sorted({f for part in [record, *record["cases"]] for f in part["failures"]}):
        say(f"Failed: {failure}")
    say(f"Saved for {record['device']} in {admission.cache_path()}")
    write_json(json_file, record)


def tune_if_needed(dtype: str) -> None:
    """Tune on a Hopper GPU that has no record, if a model in `dtype` could use a kernel."""
    from numfmt.bench import tuning
    from numfmt.ops import admission

    if dtype != "bfloat16" or admission.why_no_kernels() or admission.load() is not None:
        return
    if obstacle := admission.why_not_writable():
        say(f"This GPU stays untuned: {obstacle}.", file=sys.stderr)
        return
    say("This GPU has no tuning record yet, so tuning comes first.", file=sys.stderr)
    with progress() as stage:
        tuning.tune(stage)
