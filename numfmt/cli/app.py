"""The commands, and how a mistake ends one."""

import sys
import warnings
from collections.abc import Sequence
from typing import Annotated

import typer

from numfmt import __version__
from numfmt.cli.commands import (
    bench_kernels,
    bench_ops,
    bench_serve,
    bench_train,
    compare,
    compress,
    decompress,
    evaluate,
    generate,
    inspect,
    layout,
    plan,
    quantize,
    tune,
)
from numfmt.cli.output import say

app = typer.Typer(
    help="What low-precision number formats save, and what they cost.",
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["--help", "-h"]},
)


def _show_version(wanted: bool) -> None:
    if wanted:
        say(f"nfmt {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", "-V", callback=_show_version, help="Show the version.")
    ] = False,
) -> None:
    pass


app.command()(compare.compare)
app.command("eval")(evaluate.evaluate)
app.command()(quantize.quantize)
app.command()(generate.generate)
# So that a negative value is not read as an option.
app.command(context_settings={"ignore_unknown_options": True})(inspect.inspect)
app.command()(compress.compress)
app.command()(decompress.decompress)
app.command()(layout.layout)
app.command()(plan.plan)
app.command()(tune.tune)
benchmarks = typer.Typer(help="Measure speed on this machine.\n\nExample: nfmt bench ops")
benchmarks.command()(bench_ops.ops)
benchmarks.command()(bench_train.train)
benchmarks.command()(bench_serve.serve)
benchmarks.command()(bench_kernels.kernels)
app.add_typer(benchmarks, name="bench")


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command. A user's mistake gives one line and status 2."""
    arguments = list(sys.argv[1:] if arguments is None else arguments)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_: say(f"nfmt: {message}", file=sys.stderr)
            return app(arguments or ["--help"], prog_name="nfmt", standalone_mode=False) or 0
    except typer.TyperException as error:
        message = error.format_message()
    except OSError as error:
        message = f"{error.filename}: {error.strerror}" if error.filename else str(error)
    except (ValueError, MemoryError) as error:
        message = str(error) or "out of memory"
    say("nfmt: " + " ".join(message.split()), file=sys.stderr)
    return 2
