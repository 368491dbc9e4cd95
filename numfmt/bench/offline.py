"""Compile for a GPU on a machine that has none, and read the machine code.

Needs the `offline` extra and `JAX_PLATFORMS=cpu`. A process can compile kernels for only one
architecture.
"""

import collections
import dataclasses
import importlib.metadata
import os
import re
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import jax
from jax.experimental import topologies

from pallas_kernels.architectures import HOPPER, shared_bytes

_INSTRUCTION = re.compile(r"/\*([0-9a-f]{4,})\*/\s+(?:@!?U?P\w+\s+)?([A-Z][\w.]*)(.*)")
# Whatever XLA_FLAGS says, as counts from a quicker compiler would mean nothing.
_AS_USERS_COMPILE = {
    "xla_backend_optimization_level": 3,
    "xla_llvm_disable_expensive_passes": False,
}
# XLA's cost model alone reads the rates. Without a CUDA version it would widen FP8 products.
# But for the architecture and its shared memory, this describes an H100.
_GPU = """
  platform_name: "CUDA" device_description_str: "NVIDIA sm_%(architecture)d"
  runtime_version { major: 13 }
  gpu_device_info {
    runtime_version: "13.0.0" driver_version: "13.0.0"
    cuda_compute_capability { major: %(major)d minor: %(minor)d feature_extension: %(more)s }
    core_count: 132 fpus_per_core: 128 clock_rate_ghz: 1.7
    threads_per_warp: 32 threads_per_block_limit: 1024 threads_per_core_limit: 2048
    registers_per_block_limit: 65536 registers_per_core_limit: 65536
    shared_memory_per_block: 49152 shared_memory_per_block_optin: %(shared)d
    shared_memory_per_core: 233472
    block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
    device_memory_size: 80000000000 memory_bandwidth: 3000000000000 l2_cache_size: 52428800
  }"""


@dataclasses.dataclass(frozen=True)
class MachineCode:
    """One kernel's SASS.

    `main_loop` counts opcodes in the tightest loop with tensor-core work, or in the whole kernel if
    it has none. `skippable` is how many of those a branch can jump over. `host` is the MLIR that
    ends by launching it.
    """

    registers: int
    spilled_bytes: int
    shared_bytes: int
    serialized: bool
    main_loop: collections.Counter[str]
    skippable: int
    sass: str = dataclasses.field(repr=False)
    ptx: str = dataclasses.field(repr=False)
    host: str = dataclasses.field(repr=False)


def offline_devices(count: int, architecture: int = HOPPER) -> list[Any]:
    """Devices that can be compiled for, but not run on."""
    description = _GPU % {
        "architecture": architecture,
        "major": architecture // 10,
        "minor": architecture % 10,
        "more": "ACCELERATED_FEATURES" if architecture >= HOPPER else "NONE",
        "shared": shared_bytes(architecture),
    }
    return topologies.get_topology_desc(
        f"sm_{architecture}", "cuda", target_config=description, topology=f"1x1x{count}"
    ).devices


def compile_for(
    architecture: int, function: Callable[..., Any], *arguments: Any, **options: Any
) -> Any:
    """The arguments need only shapes and dtypes; `options` go to XLA."""
    (device,) = offline_devices(1, architecture)
    where = jax.NamedSharding(jax.sharding.Mesh([device], ("device",)), jax.P())
    shapes = jax.tree.map(
        lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype, sharding=where), arguments
    )
    with jax.default_device(device):  # Mosaic takes its target from here, not from the operands
        return jax.jit(function).lower(*shapes).compile(_AS_USERS_COMPILE | options)


def machine_code(
    function: Callable[..., Any], *arguments: Any, architecture: int = HOPPER
) -> MachineCode:
    """Compile a function that holds one Mosaic GPU kernel, which this process has not yet seen."""
    # This sets CUDA_ROOT, which would be lost if it first happened under the patch below.
    importlib.import_module("jax.experimental.mosaic.gpu")
    # Counts depend on the version of ptxas, and Mosaic prefers one on the path to the wheel's.
    wheel = importlib.metadata.distribution("nvidia-cuda-nvcc")
    path = f"{wheel.locate_file('nvidia/cu13/bin')}{os.pathsep}{os.environ['PATH']}"
    with tempfile.TemporaryDirectory() as folder:
        with mock.patch.dict(os.environ, MOSAIC_GPU_DUMP_TO=folder, PATH=path):
            compile_for(architecture, function, *arguments)
        (log,), (sass,), (ptx,), (passes,) = (
            [file.read_text(errors="replace") for file in Path(folder).glob(pattern)]
            for pattern in ("*.ptxas", "*.sass*", "*.ptx", "*.mlir-passes.log")
        )
    registers, spilled = (
        int(re.findall(pattern, log)[0])
        for pattern in (r"(\d+) registers", r"(\d+) bytes spill st")
    )
    shared = int(re.findall(r"dynamic_shared_memory_size %c(\d+)_i32", passes)[0])
    host = passes[: passes.index("\n", passes.rindex("gpu.launch_func"))].rpartition("IR Dump")[2]
    return MachineCode(
        registers, spilled, shared, "serialized" in log, *_main_loop(sass), sass, ptx, host
    )


def is_product(opcode: str) -> bool:
    """Whether the tensor cores run it."""
    return opcode.partition(".")[0].endswith("MMA")


def _main_loop(sass: str) -> tuple[collections.Counter[str], int]:
    opcodes: list[str] = []
    labels: dict[str, int] = {}
    branches = []
    for line in sass.splitlines():
        if label := re.match(r"\s*(\.L\w+):", line):
            labels[label[1]] = len(opcodes)
        elif instruction := _INSTRUCTION.search(line):
            opcodes.append(instruction[2])
            if instruction[2].startswith("BRA") and (to := re.search(r"\.L\w+", instruction[3])):
                branches.append((len(opcodes), to[0]))
    jumps = [(after, labels[target]) for after, target in branches]

    def is_working(start: int, end: int) -> bool:
        # A barrier's retry path lies after the kernel's end, and jumps back into the loop.
        return "EXIT" not in opcodes[start:end] and any(map(is_product, opcodes[start:end]))

    loops = [range(to, after) for after, to in jumps if is_working(to, after)]
    loop = min(loops, key=lambda loop: len(loop), default=range(len(opcodes)))
    skipped = {i for after, to in jumps if after in loop and to in loop for i in range(after, to)}
    return collections.Counter(opcodes[index] for index in loop), len(skipped)
