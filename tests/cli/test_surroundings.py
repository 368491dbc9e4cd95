"""Commands that are killed, cut off from the hub, or given files from another system."""

import json
import shutil
import socket
import subprocess
import sys

import huggingface_hub.constants
import pytest

from numfmt.checkpoints.containers import hub
from numfmt.checkpoints.containers.atomic import atomically
from numfmt.cli import main
from numfmt.ops.gpu import tuning_record

SHORT = "--windows", 2, "--length", 16
KILLED = """
import os, sys
from numfmt.checkpoints.archive import records
from numfmt.cli import main
records.Writer.put = lambda *_: os._exit(9)
main(sys.argv[1:])
"""


def test_the_next_run_removes_what_a_killed_one_left(run, model, tmp_path):
    command = "compress", model, "-o", tmp_path / "my output"
    assert subprocess.run([sys.executable, "-c", KILLED, *map(str, command)]).returncode == 9
    assert not (tmp_path / "my output").exists() and len([*tmp_path.glob(".*")]) == 1
    run(*command)
    assert (tmp_path / "my output").is_dir() and not [*tmp_path.glob(".*")]


def test_it_spares_a_run_that_is_alive_and_an_output_that_was_moved_aside(tmp_path):
    def write(text):
        with atomically(tmp_path / "out", folder=False, force=True) as draft:
            draft.write_text(text)

    with atomically(tmp_path / "out", folder=False, force=True) as draft:
        draft.write_text("slow")
        write("quick")
        dead = draft.parent.with_name(draft.parent.name.replace(".partial", "2.partial"))
    assert (tmp_path / "out").read_text() == "slow"
    (dead / "old").mkdir(parents=True)
    write("later")
    assert (dead / "old").is_dir()


@pytest.fixture
def offline(model, tmp_path, monkeypatch):
    """The hub's cache holds the model as me/tiny, and the hub is out of reach."""
    repository, commit = tmp_path / "hub cache" / "models--me--tiny", "0" * 40
    shutil.copytree(model, repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(commit)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(repository.parent))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)


def test_a_cached_model_needs_no_network(run, refusal, model, offline, tmp_path):
    assert run("eval", "me/tiny", "--reference", model, *SHORT)[1]["kl"] == 0
    assert "the hub did not supply it" in refusal("eval", "me/other")
    run("compress", "me/tiny", "-o", tmp_path / "small")
    run("decompress", tmp_path / "small", "-o", tmp_path / "back")
    for file in model.iterdir():
        assert (tmp_path / "back" / file.name).read_bytes() == file.read_bytes()


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_configs_as_windows_saves_them(run, model, tmp_path, encoding):
    (tmp_path / "my text.txt").write_text("a bad café\n" * 9, "utf-8")
    command = "eval", model, "--text", tmp_path / "my text.txt", *SHORT
    expected = run(*command)[1]
    for path in model.glob("*.json"):
        content = json.dumps(json.loads(path.read_bytes()), indent=2, ensure_ascii=False)
        path.write_text(content, encoding, newline="\r\n")
    assert run(*command)[1] == expected


def test_a_cache_that_cannot_be_written_is_found_before_tuning(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(tuning_record, "why_no_kernels", lambda: None)
    (tmp_path / "file").touch()  # root may write anywhere else
    monkeypatch.setenv("NUMFMT_CACHE", str(tmp_path / "file" / "cache"))
    assert main(["tune"]) == 2 and "set NUMFMT_CACHE" in capsys.readouterr().err


@pytest.mark.parametrize(
    "link", ["https://huggingface.co/me/tiny", "hf.co/me/tiny/tree/main", "me/tiny/"]
)
def test_a_pasted_link_names_the_model(link, run, refusal, offline, tmp_path):
    assert run("plan", link)[1]["parameters"] == 19456
    (config,) = tmp_path.glob("hub cache/**/config.json")
    assert "the hub's cache" in refusal("plan", link, "--json", config)


def test_a_hub_that_never_answers_is_given_up_on(refusal, offline, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        endpoint = f"http://127.0.0.1:{silent.getsockname()[1]}"
        monkeypatch.setattr(huggingface_hub.constants, "ENDPOINT", endpoint)
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(hub, "_PATIENCE", 0.2)
        assert "not cached, and the hub is out of reach" in refusal("eval", "me/other")
