"""A whole model against llama.cpp (`llama-cpp-python`), with random weights of equal size."""

import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import jax.numpy as jnp
import numpy as np

from numfmt.bench import serving
from numfmt.bench.comparisons import Comparison, threads
from numfmt.llm import Config, sizes
from numfmt.quant import get_scheme

PROMPT, TOKENS = 128, 64
# Schemes that take the same bits as llama.cpp's types. Its embeddings are always Q8_0.
SCHEMES = {
    "Q4_0": get_scheme("int4", block=32, symmetric=True),
    "Q8_0": get_scheme("int8", block=32, scale_format="bf16"),
}
_BLOCK = "attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down"


def against(kind: str, config: Config, rounds: int) -> list[Comparison]:
    """Milliseconds a token in each phase at batch 1, with exact activations and with INT8 ones."""
    model, scheme = sizes.random_model(config, jnp.float32), SCHEMES[kind]
    setup = serving.Setup(PROMPT, TOKENS, rounds, np.inf, np.nan, None)
    prompt = jnp.ones((1, PROMPT), jnp.int32)
    ours = {
        note: serving.variants(model, [scheme], inputs, SCHEMES["Q8_0"], None, lambda: None)[1]
        for note, inputs in (("", None), (", int8 activations", get_scheme("int8")))
    }
    with tempfile.TemporaryDirectory() as folder:
        size = _write(path := Path(folder) / "model.gguf", config, kind)
        turns = [_turn(path, flash_attention) for flash_attention in (False, True)]
        turns += [
            lambda v=v: [seconds for seconds, _ in serving.turn_of(v, prompt, setup)]
            for v in ours.values()
        ]
        seconds = [[turn() for turn in turns] for _ in range(1 + rounds)][1:]  # the first compiles
    ms = 1e3 * np.median(seconds, 0) / [PROMPT, TOKENS]
    return [
        Comparison(
            f"{scheme.name} {phase}, {variant.weight_bytes / 1e6:.0f} MB{note}",
            float(own[index]),
            f"llama.cpp {kind}, {size / 1e6:.0f} MB",
            float(ms[:2, index].min()),
        )
        for (note, variant), own in zip(ours.items(), ms[2:], strict=True)
        for index, phase in enumerate(serving.PHASES)
    ]


def _write(path: Path, config: Config, kind: str) -> int:
    """A model with tied embeddings in Q8_0 and other matrices in `kind`; returns their bytes."""
    import gguf

    writer, rng, size = gguf.GGUFWriter(path, "llama"), np.random.default_rng(0), 0
    writer.add_context_length(config.max_length)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_vocab_size(config.vocab_size)
    writer.add_tokenizer_model("none")

    def random(shape: tuple[int, int], kind: str) -> tuple[np.ndarray, object]:
        stored = gguf.GGMLQuantizationType[kind]
        return gguf.quantize(0.02 * rng.standard_normal(shape, np.float32), stored), stored

    norm = np.ones(config.hidden_size, np.float32), None
    width, inner = config.hidden_size, config.intermediate_size
    q, kv = (config.head_dim * n for n in (config.num_attention_heads, config.num_key_value_heads))
    shapes = (q, width), (kv, width), (kv, width), (width, q), *[(inner, width)] * 2, (width, inner)
    block = {name: random(shape, kind) for name, shape in zip(_BLOCK, shapes, strict=True)}
    block |= {"attn_norm": norm, "ffn_norm": norm}
    tensors = {
        "token_embd": random((config.vocab_size, config.hidden_size), "Q8_0"),
        "output_norm": norm,
    }
    for index in range(config.num_hidden_layers):
        tensors |= {f"blk.{index}.{name}": tensor for name, tensor in block.items()}
    for name, (data, stored) in tensors.items():
        writer.add_tensor(f"{name}.weight", data, raw_dtype=stored)  # type: ignore[arg-type]
        size += data.nbytes
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return size


def _turn(path: Path, flash_attention: bool) -> Callable[[], list[float]]:
    """A function that gives the seconds of one prefill and of one decode, with no sampling."""
    import llama_cpp

    model = llama_cpp.Llama(
        str(path),
        n_ctx=PROMPT + TOKENS,
        n_threads=threads(),
        n_threads_batch=threads(),
        flash_attn=flash_attention,
        verbose=False,
    )

    def run() -> list[float]:
        model.reset()
        start = time.perf_counter()
        model.eval([1] * PROMPT)
        middle = time.perf_counter()
        for _ in range(TOKENS):
            model.eval([1])
        return [middle - start, time.perf_counter() - middle]

    return run
