"""Which files belong to a model, and so which of them an output may replace."""

import filecmp
import fnmatch
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

_WEIGHTS = "*.safetensors *.gguf *.nfz pytorch_model*.bin"
_COMPANIONS = """
    config.json generation_config.json quant_config.json quantize_config.json hf_quant_config.json
    preprocessor_config.json processor_config.json *.index.json numfmt-compressed.json recipe.yaml
    tokenizer.json tokenizer.model tokenizer_config.json special_tokens_map.json added_tokens.json
    vocab.json vocab.txt merges.txt spiece.model *.tiktoken chat_template.jinja chat_template.json
    modeling_*.py configuration_*.py tokenization_*.py README.md LICENSE LICENSE.* NOTICE NOTICE.*
    .gitattributes .DS_Store
"""
SCRATCH = ".partial", ".nfmt-resume"


def is_model_file(name: str) -> bool:
    return _fits(name, _WEIGHTS) or _fits(name, _COMPANIONS)


def entries(folder: Path) -> list[Path]:
    """Without what our own unfinished runs keep there."""
    return sorted(p for p in folder.iterdir() if not (p.name[0] == "." and p.suffix in SCRATCH))


def check_replaceable(target: Path, source: Path | None) -> None:
    """Besides a model's files, only exact copies of the source's may be removed."""
    if not target.is_dir():
        with target.open("rb") as file:
            start = file.read(9)
        if start and not (_fits(target.name, _WEIGHTS) or _starts_tensors(start)):
            raise FileExistsError(f"{target} is not a model's file, so force does not replace it")
        return
    files = [*_files(target)]
    is_a_model = any(_fits(path.name, _WEIGHTS) for path in files)
    for path in files:
        name = path.relative_to(target)
        named = is_a_model and path.parent == target and is_model_file(path.name)
        if not named and not (source and _is_copy(path, source / name)):
            raise FileExistsError(
                f"{target} holds {name}, which is not a model's file, so force does not replace it"
            )


def check_report(report: Path, taken: Iterable[str | Path], whole_folders: bool) -> None:
    """Refuse a report that would overwrite what a command reads or writes.

    Of a folder that is every file if `whole_folders`, and otherwise the model's files.
    """
    for each in map(Path, taken):
        files = [each]
        if each.is_dir():
            files = [*_files(each)] if whole_folders else []
            files += [p for p in [*each.iterdir(), each / report.name] if is_model_file(p.name)]
        elif not each.exists() and report.resolve().is_relative_to(_hub_cache()):
            raise ValueError(f"cannot write {report}: it is in the hub's cache")
        elif each.is_file():  # a file's config is read with it
            files += each.parent.glob("*config.json")
        if hit := next((path for path in files if _is_same(report, path)), None):
            raise ValueError(f"cannot write {report}: this command also uses {hit}")


def _fits(name: str, patterns: str) -> bool:
    return any(fnmatch.fnmatchcase(name, pattern) for pattern in patterns.split())


def _starts_tensors(start: bytes) -> bool:
    """Whether a file is safetensors, compressed or plain."""
    return start[1:7] == b"numfmt" or start[4:] == b"\0\0\0\0{"


def _files(folder: Path) -> Iterator[Path]:
    for path in entries(folder):
        yield from _files(path) if path.is_dir() and not path.is_symlink() else [path]


def _is_copy(path: Path, original: Path) -> bool:
    return path.is_file() and original.is_file() and filecmp.cmp(path, original, shallow=False)


def _is_same(a: Path, b: Path) -> bool:
    return os.path.samefile(a, b) if a.exists() and b.exists() else a.resolve() == b.resolve()


def _hub_cache() -> Path:
    from huggingface_hub.constants import HF_HUB_CACHE

    return Path(HF_HUB_CACHE).resolve()
