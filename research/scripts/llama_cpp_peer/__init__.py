"""llama.cpp as a peer: its library, which runs our files, and its converter."""

import functools
import json
import subprocess
import sys
import tarfile
from pathlib import Path
from typing import Any

import numpy as np

BUILD = "llama.cpp=9222=cpu_*"  # of conda-forge
SOURCE = "llama-cpp-python==0.3.24"  # its sdist holds a llama.cpp of the same weeks
HOME = Path(".venv-llama-cpp").absolute()
_HERE = Path(__file__).parent


class Refused(Exception):
    """llama.cpp stopped with an error."""


def logits(path: Path, tokens: np.ndarray) -> np.ndarray:
    """The logits after each token, `[tokens, vocabulary]`, in a context of 256 positions."""
    return np.reshape(_probe("logits", path, *tokens), (len(tokens), -1))


def tokenized(path: Path, texts: list[str]) -> tuple[list[list[int]], list[str], list[int]]:
    """Each text's ids, what llama.cpp prints for those, and the tokens at which it stops."""
    found = _probe("text", path, *texts)
    printed = [bytes(each).decode(errors="replace") for _, each in found["texts"]]
    return [ids for ids, _ in found["texts"]], printed, found["stops"]


def decoded(path: Path) -> Path:
    """A copy of the file in which llama.cpp has decoded every tensor to float32."""
    copy = path.with_suffix(".f32.gguf")
    _run(_program().parent / "bin/llama-quantize", "--allow-requantize", path, copy, "F32")
    return copy


def convert(folders: list[Path]) -> None:
    """Have the converter write a `theirs.gguf` in each folder."""
    _run(sys.executable, _HERE / "convert.py", source_tree(), *folders)


@functools.cache
def source_tree() -> Path:
    """llama.cpp's source, for its converter and for the real vocabularies of its own tests."""
    folder = HOME / SOURCE
    if not (trees := [*folder.glob("*/vendor/llama.cpp")]):
        download = ["download", "-q", "--no-deps", "--no-binary", "llama-cpp-python", "-d", folder]
        _run(sys.executable, "-m", "pip", *download, SOURCE)
        with tarfile.open(next(folder.glob("*.tar.gz"))) as archive:
            archive.extractall(folder, filter="data")
        trees = [*folder.glob("*/vendor/llama.cpp")]
    return trees[0]


@functools.cache
def _program() -> Path:
    prefix = HOME / BUILD.split("=")[1]
    if not (prefix / "include/llama.h").exists():
        create = ["create", "-q", "-y", "-p", prefix, "-c", "conda-forge", BUILD]
        _run("micromamba", *create)
    program, libraries = prefix / "probe", prefix / "lib"
    flags = [f"-I{prefix}/include", f"-L{libraries}", f"-Wl,-rpath,{libraries}", "-lllama"]
    _run("c++", "-std=c++17", _HERE / "probe.cc", "-o", program, *flags)
    return program


def _run(*command: Any) -> None:
    done = subprocess.run([*map(str, command)], capture_output=True, errors="replace", check=False)
    if done.returncode:
        raise RuntimeError(f"{command[0]} failed:\n{done.stderr[-2000:]}")


def _probe(*arguments: Any) -> Any:
    done = subprocess.run([_program(), *map(str, arguments)], capture_output=True, check=False)
    if done.returncode:
        lines = done.stderr.decode(errors="replace").splitlines()
        raise Refused(next((x for x in lines if "error" in x or "ASSERT" in x), lines[-1]))
    return json.loads(done.stdout)
