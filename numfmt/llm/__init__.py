"""A Llama-family decoder in Flax NNX: loading, generation and evaluation."""

from numfmt.llm.config import Config
from numfmt.llm.generation import generate
from numfmt.llm.loading import load_model, load_tokenizer
from numfmt.llm.model import Cache, Llama

__all__ = ["Cache", "Config", "Llama", "generate", "load_model", "load_tokenizer"]
