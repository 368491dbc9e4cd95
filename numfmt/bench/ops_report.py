"""Single operations against their peers, and the GPU kernels' instruction counts."""

import dataclasses

import jax
import numpy as np

from numfmt import defaults
from numfmt.bench import comparisons, llama_cpp, ops, products
from numfmt.native import library
from numfmt.pipeline import options
from numfmt.reporting import Parts, Progress, Record, Report, Table, number, stages


class Operations(Report):
    def _parts(self) -> Parts:
        yield "{size}x{size} on {device}, jax {jax}; medians of interleaved rounds".format(**self)
        yield f"{self.threads} threads. CPU kernels: {self.cpu_kernels}."
        yield Table(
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
                for r in self.rows
            ),
            left=2,
        )
        yield "Bandwidth is a share of the fastest dense form's read rate, in the same rounds."
        if self.whole_model:
            yield "A whole model is one GGUF file that both sides run. Its times are for one token."
        if self.missing_peers:
            yield f"Not installed, so their rows are missing: {', '.join(self.missing_peers)}."


class Instructions(Report):
    def _parts(self) -> Parts:
        yield f"Machine code for sm_{self.architecture}. These are counts, not times."
        headers = ["Kernel", "Body", "Decoder", "Rows", "Instructions a value", "Budget"]
        yield Table(
            [*headers, "Registers", "Spilled bytes", "Shared KiB"],
            (
                [
                    *(str(row[key]) for key in ("kernel", "body", "decoder", "rows")),
                    f"{row['instructions']:.2f}",
                    number(row["budget"], "d"),
                    *(str(row[key]) for key in ("registers", "spilled_bytes")),
                    f"{row['shared_bytes'] / 1024:.0f}",
                ]
                for row in self.rows
            ),
            left=3,
        )


def time_ops(
    schemes: options.Schemes | None = None,
    *,
    size: int = 4096,
    rounds: int = 9,
    model: bool | None = None,
    progress: Progress | None = None,
) -> Report:
    """What `nfmt bench ops` does. `model` says whether to time a whole one against llama.cpp.

    Returns:
      `rows`, one for each operation and peer.

    Raises:
      ValueError: if `size` is no multiple of 128, or llama.cpp is wanted and missing.
    """
    storages = options.storages(schemes or (*defaults.TIMED_SCHEMES, *defaults.TIMED_LAYOUTS))
    defaults.check_ranges(rounds=rounds, size=size)
    if size % 128:
        raise ValueError(f"--size must be a multiple of 128, which qwix needs, not {size}")
    if model and not comparisons.has("llama_cpp"):
        raise ValueError("--model needs llama-cpp-python, built for this host")
    whole = comparisons.has("llama_cpp") and (not schemes if model is None else model)
    kinds = [*llama_cpp.FILES] * whole
    w = jax.numpy.asarray(np.random.default_rng(0).standard_normal((size, size), np.float32))
    advance = stages(progress)("Timing", 1 + len(storages) + len(kinds))
    rows, matrix = ops.conversions(w, rounds), products.Products(w, rounds)
    advance()
    for each in storages:
        rows += matrix.of(each)
        advance()
    for kind in kinds:
        rows += llama_cpp.against(kind, rounds)
        advance()
    return Operations(
        device=jax.devices()[0].device_kind,
        jax=jax.__version__,
        size=size,
        threads=comparisons.threads(),
        cpu_kernels=library.why_not() or library.library().instruction_set,
        whole_model=whole,
        missing_peers=[n for peer, n in comparisons.PEERS.items() if not comparisons.has(peer)],
        rows=[Record(dataclasses.asdict(row), speedup=row.speedup) for row in rows],
    )


def count_instructions(*, architecture: int = 90, progress: Progress | None = None) -> Report:
    """What `nfmt bench kernels` does. It needs no GPU.

    Args:
      architecture: 80 for sm_80, and so on. A process can compile for only one.
      progress: called as the kernels compile.

    Returns:
      `rows`, one for each kernel and number of rows.

    Raises:
      ValueError: without the `offline` extra, or for an architecture that has no kernels.
    """
    from numfmt.bench import instructions

    instructions.check_tools(architecture)
    forms = instructions.forms(architecture)
    rows, advance = [], stages(progress)("Compiling", len(forms))
    for form in forms:
        rows.append(form())
        advance()
    return Instructions(architecture=architecture, rows=rows)
