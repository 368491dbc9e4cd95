"""`save` and `load`: a pytree to a file, and any checkpoint to a pytree."""

import os
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

from numfmt.checkpoints import trees
from numfmt.checkpoints.containers import safetensors_file
from numfmt.checkpoints.containers.atomic import atomically
from numfmt.checkpoints.containers.folder import Source
from numfmt.checkpoints.conventions import own
from numfmt.checkpoints.conventions.own import Tensor
from numfmt.checkpoints.faults import interpreting
from numfmt.checkpoints.reading import Checkpoint
from numfmt.checkpoints.trees import PyTree
from numfmt.quant.where import Where, predicate


def save(path: str | os.PathLike[str], tensors: PyTree, *, force: bool = False) -> None:
    """Store a pytree in a safetensors file, from which `load` gives it back bit for bit.

    The file appears whole or not at all.

    Args:
      path: the file to write.
      tensors: a mapping of names to tensors, or any other pytree. It may hold arrays, numbers,
        random keys, `QArray`s, lossless arrays and LoRA adapters.
      force: whether to replace a file that is at `path`.

    Raises:
      FileExistsError: if the file exists and `force` is not set.
      TypeError: if a leaf cannot be stored, such as a string or a prepared weight.
      ValueError: if two leaves have the same path, once its keys are joined by slashes.

    Examples:
      >>> import tempfile
      >>> import numfmt as nf
      >>> params = {"layers": [{"w": np.ones((4, 32), np.float32)}]}
      >>> with tempfile.TemporaryDirectory() as folder:
      ...     save(f"{folder}/small.safetensors", nf.quantize_tree(params, "int8"))
      ...     small = load(f"{folder}/small.safetensors", like=params)
      >>> small["layers"][0]["w"].scheme.name
      'int8'
    """
    if trees.is_flat(tensors):
        arrays, metadata = own.flattened(tensors)
    elif tensors is None:
        raise TypeError("save takes a pytree of tensors, not None")
    else:
        arrays, metadata = own.flattened(trees.named_tensors(tensors), trees.described(tensors))
    with atomically(Path(path), folder=False, force=force) as draft:
        safetensors_file.write(draft, arrays, metadata)


def load(source: Source, *, like: PyTree = None, where: Where | None = None) -> PyTree:
    """Read a safetensors or GGUF file, a model's folder or a hub name.

    Another tool's quantized weight comes as one `QArray` of `[out, in]`, with the stored codes and
    scales, under the name that it would have if it were dense. Other tensors are JAX arrays, or
    NumPy arrays if JAX would narrow their type.

    Args:
      source: the convention is recognised from its config, metadata and tensor names.
      like: a pytree whose structure and classes the result takes. Only the paths and the shapes of
        its leaves count, so the dense parameters serve for a file of `QArray`s.
      where: `where(name)` says whether to read that tensor.

    Returns:
      A pytree like `like`, if that is given. Otherwise, a file that `save` made of a nested tree
      gives that tree in dicts, lists and tuples. Any other source, or any with `where`, gives a
      dict of the tensors by name.

    Raises:
      FileNotFoundError: if neither the disk nor the hub has the source.
      ValueError: if a file is damaged, has a setting that cannot be honoured, or does not match
        `like`.
    """
    checkpoint = Checkpoint(source, predicate(where))
    tensors = {name: _on_device(tensor) for name, tensor in checkpoint.tensors()}
    if like is not None:
        return trees.shaped_like(like, tensors, source)
    if checkpoint.tree is None or where is not None:
        return tensors
    with interpreting(source):
        return trees.rebuilt(checkpoint.tree, tensors)


def _on_device(tensor: Tensor) -> Tensor:
    if not isinstance(tensor, np.ndarray):
        return tensor
    kept = jax.dtypes.canonicalize_dtype(tensor.dtype) == tensor.dtype
    return jnp.asarray(tensor) if kept and "float6" not in tensor.dtype.name else tensor.copy()
