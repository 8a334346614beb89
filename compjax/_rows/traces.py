"""A function traced at its batch, and at a prime multiple of that batch's rows.

In the large trace, an axis counts rows if the prime divides its length. That holds
through any operation, with no rule for each.
"""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from compjax._jaxpr.body import scan_layout
from compjax._jaxpr.graph import RESHAPES, Graph, Op, Value, flatten
from compjax._jaxpr.primitive import marking

type Axes = Sequence[int | None]
"""For each leaf of a batch, the axis of its rows."""


def trace(fn: Callable[[Any], Any], batch: Any, mode: Any, **options: Any) -> Any:
    """The graph of ``fn`` and the shapes it returns, with `marking` at ``mode``."""
    with marking(mode):  # The fresh lambda keeps JAX from reusing a stale trace.
        tracer = jax.make_jaxpr(lambda x: fn(x), return_shape=True, **options)
        jaxpr, output = tracer(batch)
    return flatten(jaxpr), output


def resized(batch: Any, axes: Axes, rows: Callable[[int], int]) -> Any:
    """The shapes of a batch with ``rows(n)`` rows in place of n."""

    def resize(x: Any, axis: int | None) -> Any:
        aval = jax.typeof(x)
        shape = [rows(n) if i == axis else n for i, n in enumerate(aval.shape)]
        return aval.update(shape=tuple(shape))

    leaves, structure = jax.tree.flatten(batch)
    return jax.tree.unflatten(structure, map(resize, leaves, axes))


def prime_for(graph: Graph, about: int = 0) -> int:
    """A prime that divides no length in the graph, and keeps sizes within an int32."""
    shapes = {v.shape for op in graph.every_op() for v in (*op.inputs, *op.outputs)}
    lengths = {n for shape in shapes for n in shape if n}
    largest = max(map(math.prod, shapes), default=1)
    least = max(min(about, 2**30 // max(largest, 1)), 11)
    return next(
        p
        for p in itertools.count(least)
        if all(p % k for k in range(2, math.isqrt(p) + 1))
        and all(n % p for n in lengths)
    )


def axes_of(prime: int, value: Value) -> tuple[int, ...]:
    """The axes of a value of the large trace that count rows."""
    return tuple(i for i, n in enumerate(value.shape) if n and not n % prime)


class Mismatch(Exception):
    """Two traces of a function do different things, first at the operation in it."""


def align(a: Graph, b: Graph) -> dict[Op, Op]:
    """For each operation of ``a`` but its `RESHAPES`, the same one in ``b``."""
    twins = {}
    ops = ([op for op in g.ops if op.name not in _UNALIGNED] for g in (a, b))
    for x, y in itertools.zip_longest(*ops):
        if not (x and y) or (x.name, len(x.inputs)) != (y.name, len(y.inputs)):
            raise Mismatch(x or y)
        static = x.name == "integer_pow" or (x.name == "scan" and not _scans(x))
        if static and not x.scope and _number(x) != _number(y):
            raise Mismatch(x)
        twins[x] = y
        if x.scope is None:
            for bodies in zip(x.bodies, y.bodies, strict=True):
                twins |= align(*bodies)
    return twins


_UNALIGNED = RESHAPES | {"iota"}


def _scans(op: Op) -> bool:
    return len(op.inputs) > sum(scan_layout(op.eqn))


def _number(op: Op) -> int:
    """A power's exponent, or a loop's length."""
    return op.params["y" if op.name == "integer_pow" else "length"]


def concrete(value: Value) -> np.ndarray | None:
    """A constant's numbers, if they are known while tracing."""
    if value.constant is None or isinstance(value.constant, jax.core.Tracer):
        return None
    is_key = jax.dtypes.issubdtype(value.dtype, jax.dtypes.extended)
    return None if is_key else np.asarray(value.constant)


def scalar(value: Value) -> Any:
    """The one number that fills a value, if there is one."""
    x = concrete(value.before())
    uniform = x is not None and (x.size == 1 or (x.size and (x == x.flat[0]).all()))
    return x.flat[0].item() if x is not None and uniform else None


def differing(a: Value, b: Value) -> tuple[Any, Any] | None:
    """A constant in two traces, if it differs: as numbers, or else as arrays."""
    if a.before().constant is b.before().constant:
        return None
    old, new = scalar(a), scalar(b)
    if old is None or new is None:
        old, new = concrete(a), concrete(b)
    if old is None or new is None or np.shape(old) != np.shape(new):
        return None
    return None if np.array_equal(old, new, equal_nan=True) else (old, new)


def unit(batch: Any, axes: Axes) -> int:
    """The number of rows. For sets of rows of several sizes, their common divisor."""
    pairs = zip(jax.tree.leaves(batch), axes, strict=True)
    sizes = (jax.typeof(x).shape[axis] for x, axis in pairs if axis is not None)
    return functools.reduce(math.gcd, sizes, 0)
