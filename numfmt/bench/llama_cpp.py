"""A whole model against llama.cpp (`llama-cpp-python`): both run one file of random weights."""

import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from flax import nnx

from numfmt.bench import serving
from numfmt.bench.comparisons import Comparison, threads
from numfmt.checkpoints.conventions import ggml
from numfmt.llm import Config, Decoder, load_model, pair_projections
from numfmt.llm.packing import packed
from numfmt.llm.sizes import SMOLLM2_360M
from numfmt.nn.linear import QuantizedLinear
from numfmt.ops.product import takes_quantized
from numfmt.quant import get_scheme, quantize


class File(NamedTuple):
    """A model's shapes, and the type of its embedding, which is also its head."""

    config: Config
    embedding: str


PROMPT, TOKENS = 128, 64
# K-quants need widths that 256 divides, and SmolLM2-360M's is 960.
_WIDENED = SMOLLM2_360M.but(hidden_size=1024, num_attention_heads=16, num_key_value_heads=4)
FILES = {  # by the type of the blocks' matrices
    "Q4_0": File(SMOLLM2_360M, "Q8_0"),
    "Q8_0": File(SMOLLM2_360M, "Q8_0"),
    "Q4_K": File(_WIDENED, "Q6_K"),
    "Q6_K": File(_WIDENED, "Q6_K"),
}
_BLOCK = "attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down"
_DISTINCT_ROWS = 256  # A matrix repeats these, since fitting a K-quant's scales is slow.


def against(kind: str, rounds: int) -> list[Comparison]:
    """Time a token in each phase at batch 1, with exact activations and with INT8 ones."""
    setup = serving.Setup(PROMPT, TOKENS, rounds, np.inf, None)
    prompt = jnp.ones((1, PROMPT), jnp.int32)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "model.gguf"
        size = _write(path, kind, FILES[kind])
        model = packed(pair_projections(load_model(path)))
        models = {"": model, ", int8 activations": _with_int8_activations(model)}
        ours = [serving.Variant(kind, each, None, size, size) for each in models.values()]
        turns = [_turn(path, flash_attention) for flash_attention in (False, True)]
        turns += [
            lambda v=v: [seconds for seconds, _ in serving.turn_of(v, prompt, setup)] for v in ours
        ]
        seconds = [[turn() for turn in turns] for _ in range(1 + rounds)][1:]  # the first compiles
    ms = 1e3 * np.median(seconds, 0) / [PROMPT, TOKENS]
    return [
        Comparison(
            f"{kind} {phase}, {size / 1e6:.0f} MB{note}",
            float(own[index]),
            "llama.cpp",
            float(ms[:2, index].min()),
        )
        for note, own in zip(models, ms[2:], strict=True)
        for index, phase in enumerate(serving.PHASES)
    ]


def _with_int8_activations(model: Decoder) -> Decoder:
    """Return a model with the same weights, whose linear layers round their inputs."""
    model = nnx.clone(model)
    for _, layer in nnx.iter_modules(model):
        if isinstance(layer, QuantizedLinear):
            layer.activations = get_scheme("int8")
            layer.both_quantized = takes_quantized(layer.activations, layer.kernel.get_value())
    return model


def _write(path: Path, kind: str, file: File) -> int:
    """Write a model whose blocks have matrices of type `kind`, and count its tensors' bytes."""
    import gguf

    config = file.config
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
        outputs, inputs = shape
        values = 0.02 * rng.standard_normal((_DISTINCT_ROWS, inputs), np.float32)
        rows = ggml.payload(quantize(values, kind))
        return np.resize(rows, (outputs, rows.shape[1])), gguf.GGMLQuantizationType[kind]

    norm = np.ones(config.hidden_size, np.float32), None
    width, inner = config.hidden_size, config.intermediate_size
    q, kv = (config.head_dim * n for n in (config.num_attention_heads, config.num_key_value_heads))
    shapes = (q, width), (kv, width), (kv, width), (width, q), *[(inner, width)] * 2, (width, inner)
    block = {name: random(shape, kind) for name, shape in zip(_BLOCK, shapes, strict=True)}
    block |= {"attn_norm": norm, "ffn_norm": norm}
    tensors = {
        "token_embd": random((config.vocab_size, config.hidden_size), file.embedding),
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
