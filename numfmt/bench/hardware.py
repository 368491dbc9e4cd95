"""What the device at hand has: memory, bandwidth, and a counter of energy."""

import ctypes
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp

from numfmt.bench.timing import interleaved

POWERCAP = Path("/sys/class/powercap")


class Meter(NamedTuple):
    """`start()` returns a function that gives the joules used since."""

    source: str
    start: Callable[[], Callable[[], float]]


def bandwidth() -> float:
    """Bytes a second, in the faster of two ways to read an array far larger than any cache."""
    rows = 2**14 if jax.default_backend() == "cpu" else 2**16
    w, x = jnp.ones((rows, 2**13), jnp.float32), jnp.ones(2**13, jnp.float32)
    product, total = jax.jit(jnp.matmul), jax.jit(jnp.sum)
    times = interleaved({"product": lambda: product(w, x), "sum": lambda: total(w)}, rounds=5)
    return w.nbytes / min(timing.low for timing in times.values())


def energy_meter() -> Meter | None:
    """NVML's counter on a GPU, RAPL's on a CPU, or None. Energy is never estimated."""
    return {"gpu": _nvml, "cpu": _rapl}.get(jax.default_backend(), lambda: None)()


def _nvml() -> Meter | None:
    try:
        import pynvml
    except ImportError:
        return None
    try:
        address = _pci_address(jax.local_devices()[0].local_hardware_id)
        pynvml.nvmlInit()
        card = pynvml.nvmlDeviceGetHandleByPciBusId(address)
        pynvml.nvmlDeviceGetTotalEnergyConsumption(card)
    except (pynvml.NVMLError, OSError):
        return None

    def start() -> Callable[[], float]:
        before = pynvml.nvmlDeviceGetTotalEnergyConsumption(card)
        return lambda: (pynvml.nvmlDeviceGetTotalEnergyConsumption(card) - before) / 1e3

    return Meter("NVML", start)


def _pci_address(ordinal: int) -> bytes:
    """From CUDA's driver, since NVML may number the cards otherwise."""
    cuda, device = ctypes.CDLL("libcuda.so.1"), ctypes.c_int()
    address = ctypes.create_string_buffer(32)
    if cuda.cuDeviceGet(ctypes.byref(device), ordinal) or cuda.cuDeviceGetPCIBusId(
        address, len(address), device
    ):
        raise OSError(f"CUDA gives no address for device {ordinal}")
    return address.value


def _rapl() -> Meter | None:
    def read(zone: Path, name: str = "energy_uj") -> int:
        return int((zone / name).read_bytes())

    try:
        zones = [
            z for z in POWERCAP.glob("intel-rapl:*") if b"package" in (z / "name").read_bytes()
        ]
        wraps = [read(zone, "max_energy_range_uj") for zone in zones if read(zone) >= 0]
    except OSError:  # most systems let only root read them
        return None

    def start() -> Callable[[], float]:
        before = list(zip(zones, map(read, zones), wraps, strict=True))
        return lambda: sum((read(zone) - first) % wrap for zone, first, wrap in before) / 1e6

    return Meter("RAPL, whole CPU packages", start) if zones else None
