import errno
import io
import json
import os
import shutil
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import numfmt as nf
from numfmt.checkpoints.archive import compressed, records
from numfmt.cli import main
from numfmt.lossless import archive
from tests.llm.tiny import TOKENS, save_model
from tests.support import normal, relative_error

LAYOUTS = pytest.mark.parametrize("layout", ["archive", "fixed", "tiered"])
RELEASED = Path(__file__).parents[1] / "released"
BF16 = ml_dtypes.bfloat16


def nfmt(*arguments):
    return main(list(map(str, arguments)))


def tree(folder):
    return {p.relative_to(folder): p.is_file() and p.read_bytes() for p in folder.rglob("*")}


def restored(path):
    file = io.BytesIO()
    compressed.decompress_file(path, file, lambda _: None)
    return file.getvalue()


@pytest.fixture
def model(tmp_path):
    folder = save_model(tmp_path / "a model", hidden_size=64, head_dim=16, intermediate_size=64)
    weights = load_file(folder / "model.safetensors")
    save_file({name: w.astype(BF16) for name, w in weights.items()}, folder / "model.safetensors")
    return folder


@LAYOUTS
def test_every_type_and_pattern_comes_back(layout, tmp_path, monkeypatch):
    monkeypatch.setattr(archive, "MOST_VALUES", 2**19)
    tensors = {"scalar": np.array(3, BF16), "empty": np.zeros((4, 0), BF16), "ids": np.arange(9)}
    for dtype in BF16, np.float16, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2, np.float32:
        w = tensors[np.dtype(dtype).name] = normal(1024, 1024).astype(dtype)
        w.view(f"u{w.itemsize}").flat[::16] = np.arange(2**16).astype(f"u{w.itemsize}")
    save_file(tensors, tmp_path / "in.safetensors", {"note": "é"})
    assert (
        nfmt("compress", tmp_path / "in.safetensors", "-o", tmp_path / "c", "--layout", layout) == 0
    )
    assert restored(tmp_path / "c") == (tmp_path / "in.safetensors").read_bytes()


@pytest.mark.parametrize(
    ("dtype", "bits"), [(BF16, 10.6), (np.float16, 13.6), (ml_dtypes.float8_e4m3fn, 7.3)]
)
def test_the_archive_divides_out_row_scales(dtype, bits):
    w = (normal(512, 1024) * 2 ** normal(512, 1, seed=1)).astype(dtype)
    assert 8 * sum(map(len, archive.encode(w)[1])) / w.size < bits


@LAYOUTS
def test_a_folder_loads_and_comes_back(layout, model, tmp_path):
    (model / "empty").mkdir()
    (model / "linked").symlink_to(RELEASED / "original.safetensors")
    assert nfmt("compress", model, "-o", tmp_path / "small", "--layout", layout) == 0
    assert nfmt("decompress", tmp_path / "small", "-o", tmp_path / "back") == 0
    assert tree(tmp_path / "back") == tree(model)
    loaded = nf.llm.load_model(tmp_path / "small")
    assert isinstance(loaded.layers[0].mlp.up_proj, nf.nn.QuantizedLinear) == (layout != "archive")
    assert relative_error(loaded(TOKENS), nf.llm.load_model(model)(TOKENS)) < 1e-5


@LAYOUTS
def test_version_1_opens(layout):
    assert (
        restored(RELEASED / f"v1-{layout}.nfz") == (RELEASED / "original.safetensors").read_bytes()
    )


def test_version_2_opens():
    weight = (normal(32, 256) / 50).astype(BF16)
    assert b'"huffman"' in (RELEASED / "v2-archive.nfz").read_bytes()
    assert nf.checkpoints.load(RELEASED / "v2-archive.nfz")["w"].tobytes() == weight.tobytes()


def test_data_that_repeats_keeps_the_general_code():
    w = normal(512, 1024).astype(ml_dtypes.float8_e4m3fn).astype(BF16)
    assert [archive.encode(each)[0] for each in (w * 0, normal(512, 1024).astype(BF16))] == [
        "archive",
        "huffman",
    ]
    code, parts = archive.encode(w)
    assert archive.decode(code, parts, w.shape, w.dtype).tobytes() == w.tobytes()


@LAYOUTS
def test_any_damage_is_an_error(layout, tmp_path):
    good, rng = (RELEASED / f"v1-{layout}.nfz").read_bytes(), np.random.default_rng(0)
    flipped = [*range(24), *rng.integers(0, len(good), 150).tolist()]
    cases = [good[:i] + bytes([good[i] ^ 1 << i % 8]) + good[i + 1 :] for i in flipped]
    for bad in [*cases, *(good[:i] for i in flipped), good + b"\0"]:
        (tmp_path / "bad").write_bytes(bad)
        with pytest.raises(ValueError, match=r"damaged|version|does not start"):
            list(compressed.tensors(tmp_path / "bad"))


@pytest.mark.parametrize("name", ["v1-archive", "v1-fixed", "v1-tiered", "v2-archive"])
def test_wrong_records_with_right_checksums_allocate_nothing(name, tmp_path):
    """As a faulty writer would leave them. Each is refused, or gives tensors of the stated size."""
    with (RELEASED / f"{name}.nfz").open("rb") as file:
        reader, good = records.Reader(file), []
        while file.peek(1):
            good.append(reader.take())
    rng, refused = np.random.default_rng(1), 0
    for index, record in [*enumerate(good)] * 4:
        cut = rng.integers(max(len(record), 1))
        changes = record[:cut], record.replace(b"64", b"6" * 15), b"[]", record[:cut] + record
        with (tmp_path / "bad").open("wb") as file:
            writer = records.Writer(file)
            for each in [*good[:index], changes[rng.integers(4)], *good[index + 1 :]]:
                writer.put(each)
        try:
            assert all(w.shape == e.shape for e, w in compressed.tensors(tmp_path / "bad"))
        except ValueError as error:
            refused += "cannot read" in str(error)
    assert refused > 2 * len(good)


def test_nothing_is_overwritten_or_left_half_done(model, tmp_path, monkeypatch, capsys):
    def refused(cause, *arguments):
        before = tree(tmp_path)
        assert nfmt(*arguments) == 2 and cause in capsys.readouterr().err
        assert tree(tmp_path) == before

    def full_disk(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    small, back = tmp_path / "small", tmp_path / "back"
    assert nfmt("compress", model, "-o", small) == 0
    assert nfmt("compress", model, "-o", small, "--force") == 0
    refused("--force", "compress", model, "-o", small)
    refused("overlap", "compress", model, "-o", tmp_path, "--force")
    refused("is a folder", "compress", model / "model.safetensors", "-o", small, "--force")
    refused("already compressed", "compress", small, "-o", back)
    refused("as safetensors", "compress", model / "config.json", "-o", back)
    refused("not from nfmt compress", "decompress", model, "-o", back)
    with monkeypatch.context() as patch:
        patch.setattr(records.Writer, "put", full_disk)
        refused("No space", "compress", model, "-o", small, "--force")
    (small / "config.json").write_text("{}")
    refused("has changed", "decompress", small, "-o", back)
    shutil.move(small / "model.safetensors.nfz", tmp_path)
    refused("lacks model.safetensors.nfz", "decompress", small, "-o", back)


def test_inspect_a_model(tmp_path, capsys):
    w = normal(256, 1024).astype(BF16)
    save_file({"[bold]w": w, "ids": np.arange(3)}, tmp_path / "m.safetensors")
    outputs = "--json", tmp_path / "out.json", "--plot", tmp_path / "out.svg"
    assert nfmt("inspect", tmp_path / "m.safetensors", *outputs) == 0
    assert "[bold]w" in capsys.readouterr().out and "BF16" in (tmp_path / "out.svg").read_text()
    result = json.loads((tmp_path / "out.json").read_bytes())
    (total,) = result["totals"]
    assert total["whole"] < total["archive"] < total["tiered"] < total["fixed"] < 12.03
    assert result["exponents"]["BF16"]["0"] == np.count_nonzero((abs(w) >= 1) & (abs(w) < 2))


@pytest.mark.parametrize("layout", ["fixed", "tiered"])
def test_a_large_tensor_is_restored_in_bands(layout, monkeypatch):
    monkeypatch.setattr(compressed, "_EXPANDED_AT_ONCE", 0)
    w = normal(2100, 1000).astype(ml_dtypes.bfloat16)
    c = nf.lossless.compress(w, layout)
    assert compressed.expanded(c.T).T.tobytes() == w.tobytes()
