"""The card in use, as a child process finds it, and the software that compiles for it."""

import contextlib
import ctypes
import functools
import importlib.metadata
import os
import shutil
import subprocess
import sys
from collections.abc import Callable
from concurrent.futures import Future
from threading import Thread
from typing import Any, TypeVar

import jax
from jax.extend.backend import get_default_device

from numfmt.child import Child

Result = TypeVar("Result")
_PROBE = [sys.executable, "-P", "-c", "import jax; jax.device_put(1, jax.devices('gpu')[0])"]
_PROBE_SECONDS = 60


def in_use(device: Any = None) -> Any:
    """Return `device` if it is one of this process's GPUs, and otherwise the default device."""
    is_own = device is not None and device.platform == "gpu"
    return (
        device if is_own and device.process_index == jax.process_index() else get_default_device()
    )


def environment(device: Any) -> dict[str, str]:
    """Return the variables with which a child sees only this card, and takes memory as needed."""
    variables = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    if device.platform != "gpu":
        return variables
    # JAX numbers the cards that CUDA shows it.
    shown = os.environ.get("CUDA_VISIBLE_DEVICES")
    own = shown.split(",")[device.local_hardware_id] if shown else str(device.local_hardware_id)
    return variables | {"CUDA_VISIBLE_DEVICES": own.strip(), "JAX_CUDA_VISIBLE_DEVICES": "all"}


def can_be_shared(device: Any) -> bool:
    """Say whether a child can open this card too. In exclusive mode, it cannot."""
    if device.platform != "gpu":
        return True
    with Child(_PROBE, environment=environment(device)) as child:
        return child.wait(_PROBE_SECONDS) == 0


def in_a_thread(device: Any, function: Callable[[], Result]) -> Future[Result]:
    """Start what no child can run. A new thread is outside any trace, and may be left to hang."""
    future: Future[Result] = Future()

    def run() -> None:
        try:
            with jax.default_device(device):
                future.set_result(function())
        except Exception as error:
            future.set_exception(error)

    Thread(target=run, daemon=True).start()
    return future


@functools.cache
def software() -> dict[str, str]:
    """Return the versions of JAX's CUDA plugin, ptxas and the driver. What is absent is empty."""
    installed = ((str(each.name), each.version) for each in importlib.metadata.distributions())
    plugins = {
        f"{name} {version}"
        for name, version in installed
        if name.replace("_", "-").startswith("jax-cuda")
    }
    return {"plugin": ", ".join(sorted(plugins)), "ptxas": _ptxas(), "driver": _driver()}


def _ptxas() -> str:
    """Ask each ptxas that Mosaic might take: the one on the path, and that of JAX's toolkit."""
    from jax._src.lib import cuda_path

    found = shutil.which("ptxas"), cuda_path and shutil.which("ptxas", path=f"{cuda_path}/bin")
    answers = (
        subprocess.run([each, "--version"], capture_output=True, text=True).stdout
        for each in dict.fromkeys(found)
        if each
    )
    return "; ".join(line for text in answers for line in text.splitlines() if "release" in line)


def _driver() -> str:
    version = ctypes.create_string_buffer(80)
    with contextlib.suppress(OSError):
        nvml = ctypes.CDLL("libnvidia-ml.so.1")
        if nvml.nvmlInit_v2() == 0:
            nvml.nvmlSystemGetDriverVersion(version, len(version))
            nvml.nvmlShutdown()
    return version.value.decode()
