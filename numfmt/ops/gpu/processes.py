"""Agreement among the processes of a multi-host job, which hangs unless all build one program.

Values go through JAX's coordination service. A collective would not do, since a process may trace
a function that the others never see.
"""

import contextlib
import json
import time
from typing import Any

import jax

_READ_MILLISECONDS = 60_000
_POLL_SECONDS = 0.1


def first_offered(topic: str, value: Any) -> Any:
    """Offer a value that JSON can hold. Every process gets the one that was offered first."""
    if jax.process_count() == 1:
        return value
    _offer(topic, value)
    return json.loads(_service().blocking_key_value_get(f"numfmt/{topic}", _READ_MILLISECONDS))


def all_offered(topic: str, value: Any, seconds: float) -> list[Any]:
    """Offer a value, and return those of all the processes that offer one within this time."""
    if jax.process_count() == 1:
        return [value]
    _offer(f"{topic}/{jax.process_index()}", value)
    deadline = time.monotonic() + seconds
    while True:
        offers = _service().key_value_dir_get(f"numfmt/{topic}/")
        if len(offers) == jax.process_count() or time.monotonic() > deadline:
            return [json.loads(text) for _, text in sorted(offers)]
        time.sleep(_POLL_SECONDS)


def _offer(topic: str, value: Any) -> None:
    with contextlib.suppress(jax.errors.JaxRuntimeError):  # The service keeps a key's first value.
        _service().key_value_set(f"numfmt/{topic}", json.dumps(value))


def _service() -> Any:
    from jax._src.distributed import global_state

    return global_state.client
