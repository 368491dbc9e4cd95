"""`nfmt bench ops` and `nfmt bench kernels`."""

import dataclasses
from typing import Annotated

import typer

from numfmt.cli.options import (
    MOST_ROUNDS,
    listed,
)
from numfmt.cli.output import (
    JsonFile,
    count,
    number,
    print_table,
    say,
    write_json,
)
from numfmt.cli.progress import progress

_TIMED_SCHEMES = ["fp8", "int8", "mxfp8", "int4", "nvfp4", "mxfp4", "nf4"]
_TIMED_SCHEMES += ["lossless-fixed", "lossless-tiered"]


def ops(
    scheme: Annotated[
        list[str] | None,
        listed(f"One or several. Default: {', '.join(_TIMED_SCHEMES)}."),
    ] = None,
    size: Annotated[int, count("Rows and columns of the weight.", 16384, 128)] = 4096,
    rounds: Annotated[int, count("Turns that each form gets.", MOST_ROUNDS)] = 9,
    model: Annotated[
        bool | None,
        typer.Option(
            help="Time a whole model against llama.cpp. Default: if no --scheme is given."
        ),
    ] = None,
    json_file: JsonFile = None,
) -> None:
    """Time encoding, quantizing and matmul against dense products and the peers that are installed.

    Example: nfmt bench ops --scheme nvfp4
    """
    from numfmt.llm.compression import scheme_named

    schemes = [scheme_named(name) for name in scheme or _TIMED_SCHEMES]
    if size % 128:
        raise ValueError(f"--size must be a multiple of 128, which qwix needs, not {size}")
    import jax
    import numpy as np

    from numfmt.bench import comparisons, llama_cpp, ops, products
    from numfmt.llm.sizes import SMOLLM2_360M
    from numfmt.native import library

    if model and not comparisons.has("llama_cpp"):
        raise ValueError("--model needs llama-cpp-python, built for this host")
    whole = comparisons.has("llama_cpp") and (not scheme if model is None else model)
    kinds = [*llama_cpp.SCHEMES] * whole
    w = jax.numpy.asarray(np.random.default_rng(0).standard_normal((size, size), np.float32))
    with progress() as stage:
        advance = stage("Timing", 1 + len(schemes) + len(kinds))
        rows, matrix = ops.conversions(w, rounds), products.Products(w, rounds)
        advance()
        for each in schemes:
            rows += matrix.of(each)
            advance()
        for kind in kinds:
            rows += llama_cpp.against(kind, SMOLLM2_360M, rounds)
            advance()
    kernels = library.why_not() or library.library().instruction_set
    setting = {"device": jax.devices()[0].device_kind, "jax": jax.__version__, "size": size}
    setting |= {"threads": comparisons.threads(), "cpu_kernels": kernels}
    say("{size}x{size} on {device}, jax {jax}; medians of interleaved rounds".format(**setting))
    say("{threads} threads. CPU kernels: {cpu_kernels}.".format(**setting))
    print_table(
        ["Work", "Peer, in its fastest form", "Ours ms", "Peer ms", "Speed-up", "Bandwidth"],
        (
            [
                r.work,
                r.peer,
                f"{r.ms:.2f}",
                f"{r.peer_ms:.2f}",
                f"{r.speedup:.2f}x",
                number(r.bandwidth_share, ".0%"),
            ]
            for r in rows
        ),
        left=2,
    )
    say("Bandwidth is a share of the rate at which the fastest dense form read memory meanwhile.")
    if kinds:
        say("The model has SmolLM2-360M's shapes, and its times are for one token.")
    if missing := [name for peer, name in comparisons.PEERS.items() if not comparisons.has(peer)]:
        say(f"Not installed, so their rows are missing: {', '.join(missing)}.")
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
    say("Machine code for sm_90a at 8192x28672. These are counts, not times.")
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
