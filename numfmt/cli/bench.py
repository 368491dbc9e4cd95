"""`nfmt bench ops` and `nfmt bench kernels`."""

import dataclasses
from typing import Annotated

import typer

from numfmt.cli.output import JsonFile, print_table, write_json
from numfmt.cli.progress import progress

_TIMED_SCHEMES = ["fp8", "int8", "mxfp8", "int4", "nvfp4", "mxfp4", "nf4"]
_TIMED_SCHEMES += ["lossless-fixed", "lossless-tiered"]


def ops(
    scheme: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help=f"Repeatable. Default: {', '.join(_TIMED_SCHEMES)}."),
    ] = None,
    size: Annotated[
        int, typer.Option(min=128, max=16384, metavar="N", help="Rows and columns of the weight.")
    ] = 4096,
    rounds: Annotated[int, typer.Option(min=1, metavar="N", help="Turns that each form gets.")] = 9,
    json_file: JsonFile = None,
) -> None:
    """Time encoding, quantizing and matmul against ml_dtypes, qwix and dense products.

    Example: nfmt bench ops --scheme nvfp4
    """
    from numfmt.llm.compression import scheme_named

    schemes = [scheme_named(name) for name in scheme or _TIMED_SCHEMES]
    if size % 128:
        raise ValueError(f"--size must be a multiple of 128, which qwix needs, not {size}")
    import jax

    from numfmt.bench.ops import compare_ops, has_qwix

    rows = []
    with progress() as stage:
        advance = stage("Timing", 2 + 2 * len(schemes))
        for comparisons in compare_ops(size, schemes, rounds):
            rows += comparisons
            advance()
    setting = {"device": jax.devices()[0].device_kind, "jax": jax.__version__, "size": size}
    print("{size}x{size} on {device}, jax {jax}; medians of interleaved rounds".format(**setting))
    print_table(
        ["Work", "Peer, in its fastest form", "Ours ms", "Peer ms", "Speed-up"],
        ([r.work, r.peer, f"{r.ms:.2f}", f"{r.peer_ms:.2f}", f"{r.speedup:.2f}x"] for r in rows),
        left=2,
    )
    if not has_qwix():
        print("qwix is not installed, so its rows are missing.")
    results = [dataclasses.asdict(row) | {"speedup": row.speedup} for row in rows]
    write_json(json_file, setting | {"rows": results})


def kernels(json_file: JsonFile = None) -> None:
    """Compile the weight-only kernels for Hopper and count their instructions; needs no GPU.

    Example: nfmt bench kernels
    """
    from numfmt.bench import instructions

    instructions.check_tools()
    rows = []
    with progress() as stage:
        advance = stage("Compiling", len(instructions.FORMS))
        for form in instructions.FORMS:
            rows.append(instructions.count(*form))
            advance()
    print("Machine code for sm_90a at 8192x28672. These are counts, not times.")
    print_table(
        [
            "Kernel",
            "Decoder",
            "Rows",
            "Instructions a weight",
            "Budget",
            "Registers",
            "Spilled bytes",
        ],
        (
            [
                *(str(row[key]) for key in ("kernel", "decoder", "rows")),
                f"{row['instructions']:.2f}",
                *(str(row[key]) for key in ("budget", "registers", "spilled_bytes")),
            ]
            for row in rows
        ),
        left=2,
    )
    write_json(json_file, {"rows": rows})
