"""`make scaling`: CPU time and peak memory of each job at its usual size, and at ten times that.

Each runs in its own process. Memory is what the job adds to its inputs; Linux only.
"""

import ctypes
import functools
import gc
import multiprocessing
import re
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import numfmt as nf
from numfmt.llm.text.windows import text_windows

MODEL = "HuggingFaceTB/SmolLM2-135M"


Job = Callable[[], Any]


def weight(times: int, side: int = 4096) -> jax.Array:
    rng = np.random.default_rng(0)
    return jnp.asarray(rng.standard_normal((side * times, side), np.float32).astype(jnp.bfloat16))


def matmul(times: int, _: Path) -> Job:
    return functools.partial(nf.matmul, np.ones((1, 4096)), nf.quantize(weight(times), "nvfp4").T)


def round_trip(times: int, _: Path) -> Job:
    w = weight(times)
    return lambda: nf.lossless.decompress(nf.lossless.compress(w, "tiered"))


def file(times: int, folder: Path) -> Job:
    q = nf.quantize(weight(times), "int4")

    def save_and_load() -> Any:
        nf.checkpoints.save(folder / "q", {"w": q})
        return nf.checkpoints.load(folder / "q")

    return save_and_load


def layout(times: int, _: Path) -> Job:
    w, secret = weight(times), nf.checkpoints.Layout("nvfp4", scales="swizzled")
    buffers = nf.checkpoints.to_buffers(secret, nf.quantize(w, "nvfp4"))
    return lambda: nf.infer_layout(buffers, w).tensor


def gptq(times: int, _: Path) -> Job:
    w = weight(times, 2048)
    hessian = nf.ptq.Statistics.init(2048).update(w[:4096]).hessian
    return lambda: nf.ptq.gptq(w, hessian, "int4")


def text(times: int, folder: Path) -> Job:
    words = np.random.default_rng(0).choice(["the", "café", "weights", "of", "1024"], 10**6)
    (folder / "text").write_text(" ".join(words), "utf-8")
    tokenizer = nf.llm.load_tokenizer(MODEL)
    return lambda: text_windows(folder / "text", tokenizer, 16 * times, 512)


def score(times: int, _: Path) -> Job:
    model, windows = nf.llm.load_model(MODEL), np.arange(8 * times * 256).reshape(-1, 256)
    return lambda: nf.llm.evaluate(model, [], windows)


JOBS: dict[str, Callable[[int, Path], Job]] = {
    "encode": lambda times, _: functools.partial(nf.encode, weight(times), "e4m3"),
    "quantize": lambda times, _: functools.partial(nf.quantize, weight(times), "nvfp4"),
    "prepare and matmul": matmul,
    "compress and restore": round_trip,
    "save and load": file,
    "infer_layout": layout,
    "gptq": gptq,
    "read text": text,
    "evaluate": score,
}


def megabytes(field: str) -> float:
    return int(re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[0]) / 1e3


def measure(name: str, times: int) -> tuple[float, float]:
    with tempfile.TemporaryDirectory() as folder:
        job = JOBS[name](times, Path(folder))
        jax.block_until_ready(jax.live_arrays())
        gc.collect()  # JAX frees host buffers only now
        ctypes.CDLL(None).malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")  # resets the peak
        before, start = megabytes("VmRSS"), time.process_time()
        jax.block_until_ready(job())
        return time.process_time() - start, megabytes("VmHWM") - before


if __name__ == "__main__":
    print("| Job | CPU s | At 10x | MB | At 10x |\n|---|---:|---:|---:|---:|")
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        for name in sys.argv[1:] or JOBS:
            (fast, small), (slow, large) = (pool.apply(measure, (name, n)) for n in (1, 10))
            print(f"| {name} | {fast:.3g} | {slow:.3g} | {small:.0f} | {large:.0f} |", flush=True)
