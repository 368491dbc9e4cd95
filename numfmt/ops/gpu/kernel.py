"""`Kernel`: all that first use, tuning and `make gpu` know of one GPU kernel."""

import abc
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from numfmt.ops.choice import Shape

# Multiplies `[M, K]` by `[K, N]` into float32, bit for bit as one accumulator of a card does.
CardProduct = Callable[[Any, Any], jax.Array]
Form = Callable[[Any, Any], Any]


class Workload(NamedTuple):
    """A weight's shape, the counts of rows to time it with, and how many calls share a program."""

    inputs: int
    outputs: int
    rows: tuple[int, ...]
    calls: int


class Kernel(abc.ABC):
    """One kernel: its settings, its forms, its reference and its checks.

    A subclass is a frozen dataclass, since a child process gets a pickled copy. Every form takes
    two operands, `x` and `w`. Settings of None stand for XLA's form.

    Attributes:
      tolerance: the largest `mismatch` that counts as right.
      workloads: what tuning times.
    """

    tolerance: ClassVar[float]
    workloads: ClassVar[tuple[Workload, ...]] = ()

    @property
    @abc.abstractmethod
    def name(self) -> str:
        """Its name in records and reports. Kernels of one name must be the same program."""

    def why_not_on(self, architecture: int) -> str | None:
        """Say why it cannot run on a GPU architecture, or return None if it can."""
        return None

    @abc.abstractmethod
    def default(self, shape: Shape, architecture: int) -> Any:
        """Choose settings, as a frozen dataclass, where nothing has been tuned."""

    def candidates(self, shape: Shape, architecture: int) -> list[Any]:
        """List the settings that tuning tries."""
        return [self.default(shape, architecture)]

    @abc.abstractmethod
    def checked_shapes(self) -> Sequence[Shape]:
        """List the shapes of its check, which are small and hold no whole number of tiles."""

    @abc.abstractmethod
    def operands(self, shape: Shape, key: jax.Array) -> tuple[Any, Any]:
        """Draw operands, in a form that does not depend on the settings."""

    def laid_out(self, w: Any, config: Any) -> Any:
        """Lay out `w` as `run` takes it."""
        return w

    @abc.abstractmethod
    def run(self, x: Any, w: Any, config: Any, interpret: bool) -> Any:
        """Run the kernel, or XLA's form."""

    def reference(self, x: Any, w: Any) -> Any:
        """Compute the right result, from what `operands` drew. By default it is XLA's."""
        return jax.jit(self.run, static_argnums=(2, 3))(x, self.laid_out(w, None), None, False)

    def predicted(self, x: Any, w: Any, config: Any, product: CardProduct) -> jax.Array | None:
        """Compute the very bits that `run` gives on a card, or return None if it sums nothing."""
        return None

    def twin(self, config: Any, interpret: bool) -> Form | None:
        """Return a plainer launch that must give the same bits as `run`, if there is one."""
        return None

    def proof(self, interpret: bool) -> Callable[[], jax.Array] | None:
        """Return a further test that must give true before tuning enables any setting."""
        return None


def random_matrix(key: jax.Array, rows: int, columns: int) -> jax.Array:
    """Draw Gaussian bf16 values, of which the first row's are positive.

    The product of two such rows is a long sum of one sign, which a short accumulator gets wrong.
    """
    values = jax.random.normal(key, (rows, columns), jnp.bfloat16)
    return values.at[0].set(jnp.abs(values[0]))


def dense_product(x: Any, w: Any) -> Any:
    """Multiply in float64; or for a weight of tuning's size, in float32 on the device."""
    if w.size > 2**22:
        return jnp.matmul(x.astype(jnp.float32), w.astype(jnp.float32), precision="highest")
    return np.asarray(x).astype(float) @ np.asarray(w).astype(float)


def mismatch(actual: Any, expected: Any) -> float:
    """Return the worst error over the expected value plus the typical one, or NaN if any is."""

    def worst(a: Any, b: Any) -> np.floating:
        a, b = np.asarray(a).astype(np.float32), np.asarray(b).astype(np.float32)
        # A mean would follow the few sums of one sign. This is a Gaussian's standard deviation.
        typical = 1.48 * np.median(np.abs(b))
        with np.errstate(all="ignore"):
            return np.max(np.where(a == b, 0, np.abs(a - b) / (np.abs(b) + typical)))

    return float(np.max(jax.tree.leaves(jax.tree.map(worst, actual, expected))))
