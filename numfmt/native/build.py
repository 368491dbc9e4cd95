"""Compiles the kernels for this machine on first use, and keeps them in the user's cache."""

import hashlib
import importlib.util
import os
import platform
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import jaxlib

SOURCE = Path(__file__).with_name("csrc")
INSTRUCTION_SETS = "avx512", "avx2", "portable"
FLAGS = "-std=c++17", "-O2", "-g0", "-ffp-contract=fast", "-fno-math-errno", "-pthread"
_HOW_TO_GET_ONE = "install g++ or clang++, or run `pip install ziglang` (numfmt's `compiler` extra)"


class BuildError(Exception):
    """Says why there are no kernels, and how to get them."""


def cache_folder() -> Path:
    if folder := os.environ.get("NUMFMT_CACHE"):
        return Path(folder)
    import platformdirs  # here, so that `make gpu` runs on a machine without it

    return Path(platformdirs.user_cache_dir("numfmt"))


def built(instruction_set: str | None) -> Path:
    """The shared library, for the named instruction set or else this processor's best."""
    host = "-march=native" if platform.machine() in ("x86_64", "AMD64") else "-mcpu=native"
    flags = [*FLAGS, host, "-fPIC", "-fvisibility=hidden"]
    flags += [f"-DNUMFMT_{instruction_set.upper()}"] if instruction_set else []
    # Or the compiler would still use AVX-512's registers and instructions where the host has them.
    flags += ["-mno-avx512f"] if instruction_set == "avx2" else []
    sources = [path.read_bytes() for path in sorted(SOURCE.rglob("*.*"))]
    key = _digest(repr((sources, flags, _processor(), jaxlib.__version__)).encode())
    folder = cache_folder() / "native"
    try:
        # The name holds a checksum, because loading a truncated library can kill the process.
        for path in folder.glob(f"{key}-*.so"):
            if path.stem == f"{key}-{_digest(path.read_bytes())}":
                return path
        compilers = _compilers()
        folder.mkdir(parents=True, exist_ok=True)
        if sys.stderr and sys.stderr.isatty():
            print("numfmt is building its CPU kernels, once.", file=sys.stderr)
        with tempfile.TemporaryDirectory(dir=folder, prefix=".") as scratch:
            draft = Path(scratch) / "library.so"
            _compile_with_any(
                compilers, [*flags, f"-I{SOURCE}", "-isystem", jax.ffi.include_dir()], draft
            )
            return draft.replace(folder / f"{key}-{_digest(draft.read_bytes())}.so")
    except OSError as error:
        raise BuildError(
            f"{folder} cannot keep them ({error.strerror}); set NUMFMT_CACHE to a writable folder"
        ) from error


def compile_and_link(
    command: Sequence[str], sources: Sequence[Path], output: Path, *link_flags: str
) -> None:
    """The sources compile side by side. A failure is a `CalledProcessError`."""

    def run(*arguments: str | Path) -> None:
        subprocess.run([*command, *arguments], check=True, capture_output=True, errors="replace")

    objects = [output.with_name(f"{source.stem}.o") for source in sources]
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        list(pool.map(lambda source, to: run("-c", source, "-o", to), sources, objects))
    run(*objects, *link_flags, "-o", output)


def _compile_with_any(compilers: list[list[str]], flags: list[str], output: Path) -> None:
    sources = sorted(SOURCE.rglob("*.cc"), reverse=True)  # the slowest to compile come first
    failures = []
    for compiler in compilers:
        try:
            return compile_and_link([*compiler, *flags], sources, output, "-shared")
        except subprocess.CalledProcessError as error:
            lines = [line for line in error.stderr.splitlines() if "error" in line]
            cause = lines[0].strip() if lines else f"status {error.returncode}"
            failures.append(f"{shlex.join(compiler)} failed to build them ({cause})")
    raise BuildError(f"{failures[0]}; {_HOW_TO_GET_ONE}")


def _compilers() -> list[list[str]]:
    named = [shlex.split(os.environ.get("CXX", "")), ["c++"], ["g++"], ["clang++"]]
    found = [command for command in named if command and shutil.which(command[0])]
    if importlib.util.find_spec("ziglang"):
        found.append([sys.executable, "-m", "ziglang", "c++"])
    if not found:
        raise BuildError(f"there is no C++ compiler to build them; {_HOW_TO_GET_ONE}")
    return found


def _processor() -> list[str]:
    """Hosts that share a home folder may have different instructions."""
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text("utf-8").splitlines() if cpuinfo.exists() else [platform.node()]
    features = {line for line in lines if line.startswith(("flags", "Features", "isa"))}
    return [platform.machine(), *platform.libc_ver(), *sorted(features or lines[:1])]


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:16]
