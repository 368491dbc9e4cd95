"""NVIDIA's data-centre GPUs. Rates are dense; data sheets often give the sparse, twice as high."""

import dataclasses


@dataclasses.dataclass(frozen=True)
class Gpu:
    """Peak figures. Rates are in 10^12 operations a second, or None without such tensor cores.

    `half` is the bf16 rate, or on Turing, which has no bf16, the fp16 one.
    """

    name: str
    architecture: str
    memory_gb: float
    bandwidth_gb_s: float
    half: float
    _: dataclasses.KW_ONLY
    int8: float | None = None
    fp8: float | None = None
    fp4: float | None = None
    source: str = ""


# Compilations of NVIDIA's data sheets.
_SHEETS = "github.com/astroC86/gpu-datasheet"
_SPECS = "github.com/winston-zhang-orz/gpu-specs"
_BOOK = "llmbook.apartsin.com/appendices/appendix-g-hardware-compute/section-g.1.html"
_B200 = "hmc-tech.com/gpus/nvidia-b200-vs-nvidia-l40"

GPUS = {
    gpu.name: gpu
    for gpu in [
        Gpu("T4", "Turing", 16, 300, 65, int8=130, source=_SPECS),
        Gpu("A10", "Ampere", 24, 600, 125, int8=250, source=_SHEETS),
        Gpu("A100-40GB", "Ampere", 40, 1550, 312, int8=624, source=_SHEETS),
        Gpu("A100", "Ampere", 80, 1940, 312, int8=624, source=_SHEETS),
        Gpu("L4", "Ada", 24, 300, 121, int8=242, fp8=242, source=_SPECS),
        Gpu("L40S", "Ada", 48, 864, 362, int8=733, fp8=733, source=_SPECS),
        Gpu("H100", "Hopper", 80, 3350, 990, int8=1979, fp8=1979, source=f"{_SHEETS}; {_BOOK}"),
        Gpu("H200", "Hopper", 141, 4800, 990, int8=1979, fp8=1979, source=f"{_SHEETS}; {_BOOK}"),
        Gpu("B200", "Blackwell", 192, 7700, 2250, int8=4500, fp8=4500, fp4=9000, source=_B200),
    ]
}
"""The cards that `plan` knows, by name."""
