"""A small stand-in for the parameters as they were some steps ago.

A copy would cost as much memory as the model. So each large array is kept as a count
sketch: sums of 32 entries with pseudo-random signs. Spreading the sums' changes back
gives each entry's change plus noise, so a statistic's drift is on average overstated
rather than missed.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from compjax import _axes, _control

# Their sum is 6, near the root of their number, so a uniform change counts once.
_PATTERN = "++-+--+++-+-++---+++-+--++-++-++"
_SIGNS = np.array([1 if sign == "+" else -1 for sign in _PATTERN], np.float32)
_SMALL = 256  # Arrays up to this size are kept whole.


def _is_inexact(leaf: Any) -> bool:
    return jnp.issubdtype(jnp.result_type(leaf), jnp.inexact)


def _size(leaf: Any) -> int:
    """The number of real numbers in an array."""
    is_complex = jnp.issubdtype(jnp.result_type(leaf), jnp.complexfloating)
    return math.prod(np.shape(leaf)) * (1 + is_complex)


def _length(leaf: Any) -> int:
    size = _size(leaf)
    return size if size <= _SMALL else -(-size // len(_SIGNS))


def lengths(tree: Any) -> list[int]:
    """The lengths of the sketches of a pytree's floating-point leaves."""
    return [_length(leaf) for leaf in jax.tree.leaves(tree) if _is_inexact(leaf)]


@jax.jit
def _sketch(leaf: jax.Array) -> jax.Array:
    flat = _axes.replicate(leaf).ravel().view(leaf.real.dtype).astype(jnp.float32)
    if len(flat) <= _SMALL:
        return flat
    groups = jnp.pad(flat, (0, -len(flat) % len(_SIGNS))).reshape(len(_SIGNS), -1)
    return jnp.dot(_SIGNS, groups, precision=lax.Precision.HIGHEST)


@jax.jit
def _move(leaf: jax.Array, change: jax.Array, start: jax.Array) -> jax.Array:
    change = _control.piece(change, start, _length(leaf))
    if _size(leaf) > _SMALL:
        change = jnp.outer(_SIGNS, change).ravel()[: _size(leaf)]
    change = change.astype(leaf.real.dtype).view(leaf.dtype)
    return leaf + _axes.shaped_like(change, leaf)


def sketch(tree: Any) -> jax.Array:
    """A float32 vector that is linear in a pytree's floating-point leaves."""
    leaves = filter(_is_inexact, jax.tree.leaves(tree))
    return jnp.concatenate([*map(_sketch, leaves)] or [np.zeros(0, np.float32)])


def move(params: Any, change: jax.Array, step: jax.Array) -> Any:
    """Parameters that stand for those whose sketch differs by ``change``."""
    starts = iter(_control.offsets(lengths(params), step))
    return jax.tree.map(
        lambda x: _move(x, change, next(starts)) if _is_inexact(x) else x, params
    )
