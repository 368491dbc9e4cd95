"""Whether a kernel runs, and with which settings."""

import functools
from typing import Any

import jax

from numfmt.ops.choice import Choice, Shape
from numfmt.ops.gpu import cards, first_use, processes, tuning_record
from numfmt.ops.gpu.kernel import Kernel
from pallas_kernels import architectures


def consult(
    kernel: Kernel, shape: Shape, implementation: str, asked: bool, device: Any = None
) -> Choice | str:
    """Return a kernel's settings, or why XLA should run instead.

    Args:
      kernel: the one in question.
      shape: rows, inputs and outputs.
      implementation: `"pallas"` or `"interpret"`.
      asked: whether the caller named it, and so takes it unchecked and at any speed.
      device: where the operands lie, if that is known.
    """
    interpret = implementation == "interpret"
    architecture = architectures.target(interpret)
    obstacle = tuning_record.why_no_interpreter() if interpret else tuning_record.why_no_kernels()
    if obstacle := obstacle or kernel.why_not_on(architecture):
        return obstacle
    case = None if interpret else _nearest_case(kernel, shape)
    default = kernel.default(shape, architecture)
    config = _settings_of(case, default)
    if asked:
        return Choice(implementation, "asked for", config or default)
    if not case:
        checked = "the default setting passed its check on this GPU; `nfmt tune` tries others"
        failure = first_use.why_not(kernel, cards.in_use(device))
        return failure or Choice(implementation, checked, default)
    where = f"at {case['rows']} rows of {case['inputs']}x{case['outputs']}, the nearest case tuned"
    if config is None or not case["xla_us"]:
        return f"no kernel setting proved right and faster {where}"
    speed = f"the kernel ran at {case['xla_us'] / case['kernel_us']:.2f}x XLA's speed {where}"
    return Choice(implementation, speed, config) if case["enabled"] else speed


def tuned(kernel: Kernel, shape: Shape) -> Any:
    """Return the fastest right settings at the nearest shape that was tuned, or None."""
    return _settings_of(_nearest_case(kernel, shape), kernel.default(shape, architectures.target()))


def _settings_of(case: dict[str, Any] | None, default: Any) -> Any:
    """Return a case's settings in the type of the default ones, or None if it has none."""
    return None if not case or case["config"] is None else type(default)(**case["config"])


def _nearest_case(kernel: Kernel, shape: Shape) -> dict[str, Any] | None:
    record = tuning_record.load() if jax.process_count() == 1 else _shared_record()
    return record and tuning_record.nearest_case(record, kernel.name, *shape)


@functools.cache
def _shared_record() -> Any:
    """Return the record of the first process to ask, since hosts may have different ones."""
    return processes.first_offered(f"records/{cards.in_use().device_kind}", tuning_record.load())
