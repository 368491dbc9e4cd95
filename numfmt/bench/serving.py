"""Prefill and decode, timed apart, with the variants of a model taking turns."""

import dataclasses
import functools
import re
import time
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from numfmt.autotune.timing import Timing
from numfmt.bench.hardware import Meter
from numfmt.checkpoints.reading import Checkpoint
from numfmt.llm import Decoder, generation, pair_projections
from numfmt.llm.model import hidden_states, likeliest, logits
from numfmt.llm.packing import backend_of, packed, quantize_embeddings, with_embeddings
from numfmt.lossless.naming import Storage
from numfmt.pipeline import in_memory
from numfmt.quant import Scheme, get_scheme
from numfmt.quant.qarray import leaf_bytes

BASELINE, STORED = "bf16", "stored"
PHASES = "prefill", "decode"
_CLEAR_MARGIN = 1.05
_SHORTEST_METERED = 0.5  # seconds; NVML's counter moves about ten times a second


@dataclasses.dataclass(frozen=True)
class Variant:
    """A model as it runs. `weight_bytes` and `linear_bytes` are as stored, scales included."""

    name: str
    model: Decoder
    kv: Scheme | None
    weight_bytes: int
    linear_bytes: int


@dataclasses.dataclass(frozen=True)
class Setup:
    prompt: int
    tokens: int
    rounds: int
    memory: float
    meter: Meter | None


def variants(
    model: Decoder,
    schemes: Sequence[Storage],
    activations: Scheme | None,
    embeddings: Scheme | None,
    kv: Scheme | None,
    on_variant: Callable[[], None],
) -> list[Variant]:
    """The baseline, and then one for each scheme."""
    linear = leaf_bytes(in_memory.block_kernels(model))
    rest, dense = leaf_bytes(model) - linear, packed(model)
    found = [Variant(BASELINE, _on_host(dense), None, rest + linear, linear)]
    ends, saved = (dense, 0) if embeddings is None else quantize_embeddings(model, embeddings)
    for scheme in schemes:
        if scheme != get_scheme(BASELINE):
            small, footprint = in_memory.quantize_blocks(model, scheme, activations=activations)
            size, running = footprint.model_bytes, _on_host(with_embeddings(small, ends))
            found.append(Variant(scheme.name, running, kv, size - saved, size - rest))
        on_variant()
    return found


def stored_variant(model: Decoder, kv: Scheme | None, checkpoint: Checkpoint) -> Variant:
    """A model that was loaded quantized. Its sizes are the file's, as `prepare` pads."""
    sizes = {name: entry.size for name, entry in checkpoint.entries.items()}
    homes = {
        part: name for name, each in checkpoint.assemblies.items() for part in each.parts.values()
    }
    linear = sum(sizes[part] for part, name in homes.items() if re.search(r"\.\d+\.", name))
    running = _on_host(packed(pair_projections(model)))
    return Variant(STORED, running, kv, sum(sizes.values()), linear)


def _on_host(model: Decoder) -> Decoder:
    """Variants visit an accelerator in turn, so that one's batch does not depend on the others."""
    return model if jax.default_backend() == "cpu" else jax.device_get(model)


def kv_bytes(variant: Variant, batch: int, setup: Setup) -> int:
    shapes = jax.eval_shape(
        lambda: variant.model.init_cache(batch, setup.prompt + setup.tokens, variant.kv)
    )
    return leaf_bytes(shapes.layers)


def fits(variant: Variant, batch: int, setup: Setup) -> bool:
    """Weights, the cache, and a rough allowance for one layer's activations in prefill."""
    config = variant.model.config
    scores = config.num_attention_heads * (setup.prompt + setup.tokens)
    working = 8 * batch * setup.prompt * (scores + config.intermediate_size)
    return variant.weight_bytes + kv_bytes(variant, batch, setup) + working <= setup.memory


def measure(
    group: Sequence[Variant], batch: int, setup: Setup, on_turn: Callable[[], None]
) -> list[dict]:
    """A row for each of `group`."""
    vocabulary = group[0].model.config.vocab_size
    prompt = jnp.asarray(np.random.default_rng(0).integers(0, vocabulary, (batch, setup.prompt)))
    turns: list[list[tuple]] = [[] for _ in group]
    for _ in range(1 + setup.rounds):
        for variant, own in zip(group, turns, strict=True):
            own.append(turn_of(variant, prompt, setup))
            on_turn()
    timed = (np.array(own[1:]) for own in turns)  # the first turn compiles
    return [_row(variant, batch, setup, own) for variant, own in zip(group, timed, strict=True)]


@functools.partial(jax.jit, static_argnums=(0, 3, 4))
def _prefill(structure: Any, leaves: list, prompt: jax.Array, tokens: int, kv: Any) -> Any:
    model = jax.tree.unflatten(structure, leaves)
    empty = model.init_cache(len(prompt), prompt.shape[1] + tokens, kv)
    hidden, cache = hidden_states(model, prompt, empty)
    assert cache is not None
    return generation.begin(cache, likeliest(logits(model, hidden[:, -1])), tokens)


def turn_of(variant: Variant, prompt: jax.Array, setup: Setup) -> tuple:
    """Seconds and joules, for prefill and then for decode."""

    def timed(work: Callable[[], Any]) -> tuple[Any, tuple[float, float]]:
        joules = setup.meter.start() if setup.meter else lambda: np.nan
        start = time.perf_counter()
        result = jax.block_until_ready(work())
        return result, (time.perf_counter() - start, joules())

    model = jax.block_until_ready(jax.device_put(variant.model))
    leaves, structure = jax.tree.flatten(model)
    decode, no_stops = generation.decoder(model), jnp.zeros(0, jnp.int32)
    state, first = timed(lambda: _prefill(structure, leaves, prompt, setup.tokens, variant.kv))
    return first, timed(lambda: decode(state, setup.tokens, no_stops, 0.0, None))[1]


def _row(variant: Variant, batch: int, setup: Setup, turns: np.ndarray) -> dict[str, Any]:
    model, kv = variant.model, kv_bytes(variant, batch, setup)
    row: dict[str, Any] = {"scheme": variant.name, "batch": batch, "kv_bytes": kv}
    row["backend"] = backend_of(model).implementation
    row |= {"weight_bytes": variant.weight_bytes, "linear_bytes": variant.linear_bytes}
    for phase, count, (seconds, joules) in zip(
        PHASES, (setup.prompt, setup.tokens), turns.transpose(1, 2, 0), strict=True
    ):
        rate = Timing.of((batch * count / seconds).tolist())
        metered = joules.sum() > 0 and seconds.sum() >= _SHORTEST_METERED
        row[phase] = {
            "tokens_per_second": rate.median,
            "quartiles": [rate.low, rate.high],
            "tokens_per_joule": batch * count * len(joules) / joules.sum() if metered else None,
        }
    # A step reads only a few rows of an embedding that is not also the head.
    read = leaf_bytes(model) - (model.lm_head is not None) * leaf_bytes(model.embed_tokens) + kv
    row["decode"]["bytes_per_second"] = read * row["decode"]["tokens_per_second"] / batch
    return row


def with_bandwidth_shares(rows: Sequence[dict[str, Any]], measured: float) -> float:
    """Add each row's share of the bandwidth, and return that. No row can have exceeded it."""
    bandwidth = max(measured, *(row["decode"]["bytes_per_second"] for row in rows))
    for row in rows:
        row["decode"]["bandwidth_share"] = row["decode"]["bytes_per_second"] / bandwidth
    return bandwidth


def verdict(name: str, rows: Sequence[dict[str, Any]]) -> dict[str, str]:
    """What a scheme buys. Speed counts if decode is clearly faster at some shared batch."""
    own = {row["batch"]: row for row in rows if row["scheme"] == name}
    dense = {row["batch"]: row for row in rows if row["scheme"] == BASELINE}
    shared = [(own[batch], dense[batch]) for batch in own if batch in dense]

    def ratio(phase: str, pair: tuple[dict, dict]) -> float:
        return pair[0][phase]["tokens_per_second"] / pair[1][phase]["tokens_per_second"]

    faster = any(
        ratio("decode", pair) > _CLEAR_MARGIN
        and pair[0]["decode"]["quartiles"][0] > pair[1]["decode"]["quartiles"][1]
        for pair in shared
    )
    sizes = [a["weight_bytes"] / b["weight_bytes"] for a, b in shared[:1]]
    alone = [str(batch) for batch in own if batch not in dense]
    smaller = bool(alone) or any(size * _CLEAR_MARGIN < 1 for size in sizes)
    facts = [f"{size:.2f}x the weight bytes" for size in sizes]
    for phase in reversed(PHASES if shared else ()):
        rates = (f"{ratio(phase, pair):.2f}x at batch {pair[0]['batch']}" for pair in shared)
        facts.append(f"{phase} {', '.join(rates)}")
    facts += [f"fits batch {', '.join(alone)}, which bf16 does not"] * bool(alone)
    buys = [["neither", "footprint"], ["speed", "both"]][faster][smaller]
    return {"scheme": name, "buys": buys, "because": "; ".join(facts) or "no batch fits"}
