"""Language models in Flax NNX: loading, generation and evaluation."""

from numfmt.llm.config import Config
from numfmt.llm.evaluation import Score, evaluate
from numfmt.llm.generation import generate
from numfmt.llm.layers.cache import Cache
from numfmt.llm.loading import load_model, load_tokenizer
from numfmt.llm.model import Decoder
from numfmt.llm.models import register
from numfmt.llm.models.architecture import Architecture, LayerGroup
from numfmt.llm.pairing import pair_projections

__all__ = [
    "Architecture",
    "Cache",
    "Config",
    "Decoder",
    "LayerGroup",
    "Score",
    "evaluate",
    "generate",
    "load_model",
    "load_tokenizer",
    "pair_projections",
    "register",
]
