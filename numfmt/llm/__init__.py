"""A Llama-family decoder in Flax NNX: loading, generation and evaluation."""

from numfmt.llm.cache import Cache
from numfmt.llm.config import Config
from numfmt.llm.evaluation import Score, evaluate
from numfmt.llm.generation import generate
from numfmt.llm.loading import load_model, load_tokenizer
from numfmt.llm.model import Llama
from numfmt.llm.pairing import pair_projections

__all__ = [
    "Cache",
    "Config",
    "Llama",
    "Score",
    "evaluate",
    "generate",
    "load_model",
    "load_tokenizer",
    "pair_projections",
]
