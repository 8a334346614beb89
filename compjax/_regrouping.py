"""Puts the same rows into other batches. A fully marked loss cannot tell."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

Groupings = tuple[list[Any], list[Any]]

_TOLERANCE = 3e-4
_SCATTERED_ROWS = 16


class _Pair(NamedTuple):
    """Two batches that differ only in their rows."""

    a: Any
    b: Any
    has_rows: list[bool]  # For each leaf.
    sizes: tuple[int, int]

    def combine(self, join: Callable[[jax.Array, jax.Array], jax.Array]) -> Any:
        leaves = zip(
            self.has_rows, *map(jax.tree.leaves, (self.a, self.b)), strict=True
        )
        joined = [join(x, y) if has_rows else x for has_rows, x, y in leaves]
        return jax.tree.unflatten(jax.tree.structure(self.a), joined)


def _is_key(x: jax.Array) -> bool:
    legacy = x.shape == (2,) and x.dtype == np.uint32
    return legacy or jnp.issubdtype(x.dtype, jax.dtypes.prng_key)


def _find_pair(sample: Sequence[Any]) -> _Pair | None:
    """None if the rows are unclear, or something else differs, such as a random key."""
    a = sample[0]
    for b in sample[1:]:
        if len({jax.tree.structure(a), jax.tree.structure(b)}) > 1:
            continue
        leaves = list(zip(jax.tree.leaves(a), jax.tree.leaves(b), strict=True))
        differing = [(x, y) for x, y in leaves if not jnp.array_equal(x, y)]
        sizes = {x.shape[:1] + y.shape[:1] for x, y in differing}
        if len(sizes) == 1 and all(
            x.ndim and x.shape[1:] == y.shape[1:] and not _is_key(x)
            for x, y in differing
        ):
            has_rows = [
                x.shape[:1] + y.shape[:1] in sizes and not _is_key(x) for x, y in leaves
            ]
            return _Pair(a, b, has_rows, sizes.pop())
    return None


def scattered(sample: Sequence[Any]) -> Groupings | None:
    """Some rows one by one, and as a single batch. This shows the most."""
    if (pair := _find_pair(sample)) is None:
        return None
    size = min(sum(pair.sizes), _SCATTERED_ROWS)

    def rows(first: int, stop: int) -> Any:
        return pair.combine(
            lambda x, y: jnp.concatenate([x[:size], y[:size]])[first:stop]
        )

    return [rows(i, i + 1) for i in range(size)], [rows(0, size)]


def exchanged(sample: Sequence[Any]) -> Groupings | None:
    """Two batches, before and after trading rows. This needs no new shape."""
    if (pair := _find_pair(sample)) is None:
        return None
    if pair.sizes == (1, 1):
        return scattered(sample)
    k = max(min(pair.sizes) // 2, 1)
    a = pair.combine(lambda x, y: jnp.concatenate([y[:k], x[k:]]))
    b = pair.combine(lambda x, y: jnp.concatenate([x[:k], y[k:]]))
    return [pair.a, pair.b], [a, b]


def matters(groupings: Groupings, solve: Callable[[list[Any]], Any]) -> bool:
    """Whether the grouping changes the arrays from ``solve`` by more than rounding."""

    def flatten(result: Any) -> np.ndarray:
        return np.concatenate(
            [np.ravel(x).astype(float) for x in jax.tree.leaves(result)]
        )

    result = solve(groupings[0])
    before, after = flatten(result), flatten(solve(groupings[1]))
    if not np.isfinite([before, after]).all():
        return False
    rounding = 8 * max(float(jnp.finfo(x.dtype).eps) for x in jax.tree.leaves(result))
    allowed = max(_TOLERANCE, rounding) * np.linalg.norm(before) + rounding
    change = np.linalg.norm(after - before)
    if change <= allowed:
        return False
    # An ill-conditioned loss moves as much when its data moves by a rounding error.
    nudged = [_nudge(batch, (-1) ** i) for i, batch in enumerate(groupings[0])]
    return bool(change > allowed + 4 * np.linalg.norm(flatten(solve(nudged)) - before))


def _nudge(batch: Any, sign: int) -> Any:
    def nudge(x: jax.Array) -> jax.Array:
        floating = jnp.issubdtype(x.dtype, jnp.floating)
        return x * (1 + sign * float(jnp.finfo(x.dtype).eps)) if floating else x

    return jax.tree.map(nudge, batch)
