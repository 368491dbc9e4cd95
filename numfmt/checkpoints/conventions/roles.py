"""What a module does, from its name: files do not say what kind of layer a matrix belongs to.

It is tested against transformers' models, whose names `research/scripts/module_names.py` lists.
"""

import collections
import re
from collections.abc import Iterable

HEAD, EMBEDDING, ROUTER = "an output head", "an embedding", "a router"
# Patterns for a module's whole path. The first that fits decides.
PATTERNS = {
    ROUTER: r"(.*\.)?(gate|router|\w+_router|shared_expert_gate|router_gate|gating_network"
    r"|ffn_gate_inp)(\.(gate|wg|layer|linear|classifier|proj|router_mlp\.\w+))?",
    HEAD: r"(.*\.)?((?![qkv]_)\w+_heads?|cls|pred_layer)(\..*)?"
    r"|(.*\.)?(embed_out|lm_loss|vocab_projector|output_layer|output_projection|unembed\w*"
    r"|(head|predictions)\.decoder|transformer\.ff_out|qa_outputs|logits_(dense|proj))"
    r"|(\w+\.)?(classifier|score|head|output|decoder|proj_out)",
    EMBEDDING: r"(.*\.)?((\w*_)?emb(ed(ding|der)?s?)?(_\w+)?(\.\d+)?|\w+embeddings?|wte|wpe|shared"
    r"|w|pe_k|relative_attention_bias|bias_values|audio_bos_eos_token|codebook|\w+_embd)",
}
TOWER = "part of a vision or audio tower"
# The encoders of a multimodal model, and the layers that join them to its language model.
TOWER_PATTERN = (
    r"(.*\.)?(visual|(vision|audio|image|video|speech)_(tower|model|encoder|adapter|projection)"
    r"|(multi_?modal|mm)_projector|embed_(vision|audio)|connector)\..*"
)
# Servers join each set into one layer, and keep one tensor scale for it.
FUSED = [
    *(
        [pattern.format(letter) for letter in "qkv"]
        for pattern in ("{}_proj", "{}", "w{}", "W{}", "to_{}", "{}_lin", "linear_{}", "project_{}")
    ),
    ["query", "key", "value"],
    ["query_proj", "key_proj", "value_proj"],
    ["q_a_proj", "kv_a_proj_with_mqa"],
    ["wq_a", "wkv"],
    ["in_proj_qkv", "in_proj_z"],
    ["in_proj_b", "in_proj_a"],
    ["wk", "weights_proj"],
    ["gate_proj", "up_proj", "dense_h_to_4h"],
    ["w1", "w3", "v1"],
    ["w1", "w2"],  # where there is no w3
    ["wi_0", "wi_1"],
    ["fc1", "fc3"],
    ["linear", "linear_v"],
]
# The model types whose linear layers are `Conv1D`, and so are stored as `[in, out]`.
TRANSPOSED = "gpt2", "gpt-sw3", "openai-gpt", "imagegpt", "decision_transformer"


def role_of(module: str) -> str | None:
    """None for an ordinary linear layer."""
    return next((role for role, names in PATTERNS.items() if re.fullmatch(names, module)), None)


def is_in_tower(module: str) -> bool:
    return re.fullmatch(TOWER_PATTERN, module) is not None


def is_expert(module: str) -> bool:
    """Says whether it is a layer of a routed expert. Loaders stack those, unlike shared ones."""
    return ".experts." in module


def fused_sets(modules: Iterable[str]) -> list[list[str]]:
    """Those of `modules` that a server would join."""
    children = collections.defaultdict(set)
    for module in modules:
        name = module.rpartition(".")[2]
        children[module.removesuffix(name)].add(name)
    found = []
    for parent, names in children.items():
        for partners in FUSED:
            if len(present := [name for name in partners if name in names]) > 1:
                found.append([parent + name for name in present])
                names -= {*present}
    return found
