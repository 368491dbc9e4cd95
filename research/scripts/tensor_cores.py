"""`nf.emulation.matmul` against mmasim: `python -m research.scripts.tensor_cores [check|speed]`.

`check` compares the bits of every instruction of every card, and `speed` times both in turn, on one
core. They need mmasim, and torch with it. Set `NUMFMT_NATIVE=avx2` to time that instruction set.
"""

import functools
import itertools
import os
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
import torch
from mmasim import amd, nv_ptx

import numfmt as nf
from numfmt.emulation import cards
from numfmt.emulation.inputs import Input, format_or_scheme, input_of
from numfmt.native import library
from tests.emulation import samples

# The other names in the table stand for the same instructions as one of these.
CARDS = "V100", "A100", "Ada", "H100", "B200", "MI250", "MI300"
NVIDIA_NAMES = {"fp16": "f16", "fp32": "f32", "e8m0": "ue8m0"}
AMD_INSTRUCTIONS = {
    ("MI250", "fp16"): ("CDNA2", "f32_16x16x16f16"),
    ("MI250", "bf16"): ("CDNA2", "f32_16x16x16bf16_1k"),
    ("MI300", "fp16"): ("CDNA3", "f32_16x16x16_f16"),
    ("MI300", "bf16"): ("CDNA3", "f32_16x16x16_bf16"),
    ("MI300", "tf32"): ("CDNA3", "f32_16x16x8_xf32"),
}
TIMED = [
    ("V100", "fp16"),
    ("A100", "bf16"),
    ("A100", "tf32"),
    ("Ada", "e4m3"),
    ("H100", "bf16"),
    ("H100", "e4m3"),
    ("B200", "e4m3"),
    ("B200", "mxfp8"),
    ("B200", "nvfp4"),
    ("MI250", "bf16"),
    ("MI300", "bf16"),
    ("MI300", "e4m3fnuz"),
]


def instruction_of(card: str, a: Input, b: Input, result: str) -> Any:
    """Name an instruction to mmasim. It takes any M and N, and any multiple of its K."""
    if card.startswith("MI"):
        pair = "_".join("fp8" if each.element.name == "e4m3fnuz" else "bf8" for each in (a, b))
        fp8 = "CDNA3", f"f32_16x16x32_{pair}"
        return amd.MFMA(*AMD_INSTRUCTIONS.get((card, a.element.name), fp8))
    d, x, y = (NVIDIA_NAMES.get(name, name) for name in (result, a.element.name, b.element.name))
    length = {"tf32": 8, "f16": 16, "bf16": 16}.get(x, 32)
    if a.scale is not None:
        kind = "k64.kind::mxf4nvf4" if x == y == "e2m1" else "k32.kind::mxf8f6f4"
        scale = NVIDIA_NAMES.get(a.scale.name, "ue4m3")
        name = f"m128n8{kind}.block{a.block}.f32.{x}.{y}.{scale}"
        return nv_ptx.TCGen05MMABlockScale("Blackwell", name)
    if card == "B200":
        kind = {8: "tf32", 16: "f16", 32: "f8f6f4"}[length]
        return nv_ptx.TCGen05MMA("Blackwell", f"m64n8k{length}.kind::{kind}.{d}.{x}.{y}")
    if card == "H100":
        return nv_ptx.WGMMA("Hopper", f"m64n8k{length}.{d}.{x}.{y}")
    if card == "V100":
        return nv_ptx.MMA("Volta", f"m8n8k4.{d}.{x}.{y}.{d}")
    architecture = {"A100": "Ampere", "Ada": "Ada Lovelace"}[card]
    return nv_ptx.MMA(architecture, f"m16n8k{length}.{d}.{x}.{y}.{d}")


def as_tensor(values: Any, fmt: nf.Format, dtype: Any, packed: bool = False) -> Any:
    """Store a matrix whose K is last as mmasim's instructions take it."""
    if dtype == torch.float32:
        return torch.tensor(np.array(values))
    codes = np.array(nf.encode(values, fmt, saturate=False), order="C")
    if packed:
        codes = codes[:, ::2] << 4 | codes[:, 1::2]
    elif fmt.bits == 4:
        codes <<= 2
    return torch.tensor(codes).view(dtype)


def peer_product(card: str, inputs: tuple[Input, Input], result: str, *operands: Any) -> Callable:
    """Convert one problem's matrices, and return a function that multiplies them with mmasim."""
    a, b, c = operands
    run = instruction_of(card, *inputs, result)
    start = as_tensor(c, nf.get_format(result), run.c_type)
    if inputs[0].scale is None:
        x = as_tensor(a, inputs[0].element, run.a_type)
        y = as_tensor(b, inputs[1].element, run.b_type)
        return lambda: run(x, y, start).float().numpy()

    def parts(q: nf.QArray, dtype: Any) -> tuple[Any, Any]:
        element = q.scheme.element
        elements = as_tensor(nf.decode(q.codes, element), element, dtype, run.packing == 2)
        return elements, torch.tensor(np.array(q.scale).view(np.uint8)).view(run.s_type)

    x, x_scale = parts(a, run.a_type)
    y, y_scale = parts(b.T, run.b_type)

    def multiply() -> np.ndarray:
        total = start
        steps = a.shape[1] // run.k
        pieces = (each.chunk(steps, 1) for each in (x, y, x_scale, y_scale))
        for row, column, row_scale, column_scale in zip(*pieces, strict=True):
            total = run(row, column.T, total, row_scale, column_scale.T)
        return total.numpy()

    return multiply


def instructions() -> Iterator[tuple[str, tuple[Input, Input], str]]:
    """List every card's pairs of inputs, with each result."""
    for card in CARDS:
        for each in cards.CARDS[card]:
            for pair in itertools.product(each.inputs, each.inputs):
                if cards.instruction(card, *pair) is each:
                    yield from ((card, pair, result.name) for result in each.results)


def bits(x: Any) -> np.ndarray:
    return np.where(np.isnan(x), np.float32("nan"), x).view(np.uint32)


def check() -> bool:
    """Compare both forms with mmasim, and print each instruction in which a result differs."""
    compared = differing = 0
    for count, (card, pair, result) in enumerate(instructions(), 1):
        print(f"{card} {pair[0]} by {pair[1]} to {result}", file=sys.stderr)
        a, b, c = samples.problem(*pair, (32, 64, 32), result, seed=count)
        problems = zip(a, b, c, strict=True)
        expected = np.stack([peer_product(card, pair, result, *each)() for each in problems])
        inputs = pair[0].element, pair[1].element
        for form in "native", "xla":
            found = nf.emulation.matmul(
                a, b, c, inputs=inputs, accumulator=card, result=result, implementation=form
            )
            wrong = (bits(found) != bits(expected)).sum((1, 2))
            compared += expected.size
            differing += wrong.sum()
            if wrong.any():
                kinds = {kind: int(n) for kind, n in zip(samples.KINDS, wrong, strict=True) if n}
                print(f"{card} {pair[0]} by {pair[1]} to {result}, {form}: {kinds}", flush=True)
    print(f"{count} instructions: {differing} of {compared:,} results differ")
    return not differing


def processor_seconds(function: Callable[[], Any]) -> float:
    """Time a call. Other processes take no part in this clock."""
    start = time.process_time()
    jax.block_until_ready(function())
    return time.process_time() - start


def stored(a: np.ndarray, b: np.ndarray, storage: nf.Format | nf.Scheme) -> tuple[Any, Any]:
    """Put operands on the device. Quantizing them is no part of either library's time."""
    if isinstance(storage, nf.Scheme):
        return nf.quantize(a, storage), nf.quantize(b, storage, axis=0)
    return jax.device_put((a, b))


def speed(size: int = 1024, rounds: int = 5) -> bool:
    """Print rates in G products a second. mmasim gets the better of two shapes."""
    print(f"{library.library().instruction_set}, {size} x {size} x {size}")
    print("| Card | Inputs | numfmt | mmasim | Ratio |\n|---|---|---|---|---|")
    x, w = np.random.default_rng(0).standard_normal((2, size, size), np.float32)
    for card, name in TIMED:
        storage = format_or_scheme(name)
        ours = jax.jit(functools.partial(nf.emulation.matmul, inputs=name, accumulator=card))
        functions: dict[str, Callable[[], Any]] = {}
        functions["numfmt"] = functools.partial(ours, *stored(x, w, storage))
        products = {"numfmt": size**3}
        for side in 64, 128:
            a, b = stored(x[:side, :128], w[:128, :side], storage)
            c = np.zeros((side, side), np.float32)
            functions[f"{side}"] = peer_product(card, (input_of(storage),) * 2, "fp32", a, b, c)
            products[f"{side}"] = side * side * 128
        times = [[*map(processor_seconds, functions.values())] for _ in range(1 + rounds)]
        medians = map(statistics.median, zip(*times[1:], strict=True))  # The first round compiles.
        own, *peers = (n / t / 1e9 for n, t in zip(products.values(), medians, strict=True))
        ratio = own / max(peers)
        print(f"| {card} | {name} | {own:.1f} | {max(peers):.3f} | {ratio:.0f} |", flush=True)
    return True


if __name__ == "__main__":
    torch.set_num_threads(1)
    jobs: dict[str, Callable[[], bool]] = {"check": check, "speed": speed}
    names = sys.argv[1:] or list(jobs)
    if "speed" in names:  # XLA sizes its pool of threads by this, when it starts.
        os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    passed = [jobs[name]() for name in names]
    sys.exit(not all(passed))
