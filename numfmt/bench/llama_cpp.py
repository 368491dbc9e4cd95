"""llama.cpp as a peer, through `llama-cpp-python`, on random weights of a model's shapes."""

import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

from numfmt.llm import Config
from numfmt.llm.sizes import block_shapes

_BLOCK = "attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down"


def write(path: Path, config: Config, kind: str) -> int:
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
    block = {name: random(shape, kind) for name, shape in zip(_BLOCK, block_shapes(config), strict=True)}
    block |= {"attn_norm": norm, "ffn_norm": norm}
    tensors = {"token_embd": random((config.vocab_size, config.hidden_size), "Q8_0"), "output_norm": norm}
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


def turn(path: Path, prompt: int, tokens: int, threads: int) -> Callable[[], tuple[float, float]]:
    """A function that gives the seconds of one prefill and of one decode, with no sampling."""
    import llama_cpp

    model = llama_cpp.Llama(
        str(path),
        n_ctx=prompt + tokens,
        n_threads=threads,
        n_threads_batch=threads,
        flash_attn=FA,
        verbose=False,
    )

    def run() -> tuple[float, float]:
        model.reset()
        start = time.perf_counter()
        model.eval([1] * prompt)
        middle = time.perf_counter()
        for _ in range(tokens):
            model.eval([1])
        return middle - start, time.perf_counter() - middle

    return run
