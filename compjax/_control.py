"""Control flow that keeps a step cheap to run and to compile."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import numpy as np
from jax import lax

from compjax._statistics import select

T = TypeVar("T")


@jax.custom_batching.custom_vmap
def _in_any_lane(condition: jax.Array) -> jax.Array:
    return condition


_in_any_lane.def_vmap(lambda _, __, condition: (_in_any_lane(condition.any()), False))


def when(condition: jax.Array, compute: Callable[[], T], otherwise: T) -> T:
    """``compute()`` if ``condition`` holds, for work that is seldom needed.

    A bare `lax.cond` would compile at each call outside `jit`, and under `vmap` would
    always do the work.
    """
    if not isinstance(condition, jax.core.Tracer):
        return compute() if condition else otherwise
    return lax.cond(
        _in_any_lane(condition),
        lambda: select(condition, compute(), otherwise),
        lambda: otherwise,
    )


def offsets(lengths: Sequence[int], step: jax.Array) -> list[Any]:
    """Where pieces of the given lengths start, when laid end to end.

    XLA fuses a slice at a known offset into the kernels that use it, and so compiles
    those anew for each layer of a network. It cannot see through a `cond` on the step
    count, though that is never negative, and then equal layers share their kernels.
    """
    starts = list(map(np.int32, itertools.accumulate([0, *lengths][:-1])))
    if len(starts) <= 2 or not isinstance(step, jax.core.Tracer):
        return starts
    return lax.cond(_in_any_lane(step >= 0), lambda: starts, lambda: starts[::-1])


def piece(x: jax.Array, start: Any, length: int) -> jax.Array:
    """A slice along the first axis, from one of the `offsets`."""
    return lax.dynamic_slice_in_dim(x, start, length, allow_negative_indices=False)
