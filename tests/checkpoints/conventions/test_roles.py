"""Against transformers' models, whose names `research/scripts/module_names.py` lists."""

import json
from pathlib import Path

import pytest

from numfmt.checkpoints.conventions import roles

NAMES = json.loads(Path(__file__).with_name("module_names.json").read_bytes())
ROLES = {"head": roles.HEAD, "embedding": roles.EMBEDDING, "router": roles.ROUTER}


@pytest.mark.parametrize("kind", ROLES)
def test_every_head_embedding_and_router_is_known(kind):
    assert len(NAMES[kind]) > 10
    assert {name for name in NAMES[kind] if roles.role_of(name) != ROLES[kind]} == set()


def test_the_blocks_layers_are_ordinary():
    """Those spared are parts of routers and heads, which their classes do not show."""
    spared = [name for name in NAMES["linear"] if roles.role_of(name)]
    assert len(NAMES["linear"]) > 800 and len(spared) == 8
    assert all(any(w in name for w in ("router", "_head", "_gate", "embed")) for name in spared)


def test_transposed_models_are_known():
    assert {*NAMES["transposed"].values()} <= {*roles.TRANSPOSED}


def test_fused_sets_stay_within_a_module():
    names = ["a.w1", "a.w2", "a.w3", "b.w1", "b.w2", "c.q_proj", "d.k_proj", "d.v_proj", "d.o_proj"]
    assert roles.fused_sets(names) == [["a.w1", "a.w3"], ["b.w1", "b.w2"], ["d.k_proj", "d.v_proj"]]
