"""Puts the same rows into other batches. A fully marked loss cannot tell."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from compjax._exact.passes import Passes

_SCATTERED_ROWS = 16


class Groupings(NamedTuple):
    """Two lists of batches with the same rows, and the relative change that counts."""

    before: list[Any]
    after: list[Any]
    tolerance: float


class _Pair(NamedTuple):
    """Two batches of one structure, and which of their leaves hold rows."""

    a: Any
    b: Any
    has_rows: list[bool]
    sizes: tuple[int, ...]

    def combine(self, join: Callable[[jax.Array, jax.Array], jax.Array]) -> Any:
        """Joins the rows. Everything else, such as a random key, is that of ``a``."""
        leaves = zip(
            self.has_rows, *map(jax.tree.leaves, (self.a, self.b)), strict=True
        )
        joined = [join(x, y) if has_rows else x for has_rows, x, y in leaves]
        return jax.tree.unflatten(jax.tree.structure(self.a), joined)


def _is_key(x: jax.Array) -> bool:
    legacy = x.shape == (2,) and x.dtype == np.uint32
    return legacy or (not x.ndim and jnp.issubdtype(x.dtype, jax.dtypes.prng_key))


def _on_host(batch: Any) -> Any:
    """Rows are moved about in NumPy, which compiles nothing."""

    def fetch(x: Any) -> Any:
        if isinstance(x, np.ndarray):
            return x
        x = jnp.asarray(x)
        is_key = jnp.issubdtype(x.dtype, jax.dtypes.prng_key)
        return x if is_key or x.weak_type or len(x.devices()) > 1 else np.asarray(x)

    return jax.tree.map(fetch, batch)


def _join(x: Any, y: Any) -> Any:
    return (np if isinstance(x, np.ndarray) else jnp).concatenate([x, y])


def _find_pair(sample: Sequence[Any]) -> _Pair | None:
    """The first batch and another. Their largest leaf that differs has the rows."""
    a = _on_host(sample[0])
    for b in map(_on_host, sample[1:]):
        leaves = list(zip(jax.tree.leaves(a), jax.tree.leaves(b), strict=False))
        if len({jax.tree.structure(a), jax.tree.structure(b)}) > 1 or any(
            x.shape[1:] != y.shape[1:] for x, y in leaves
        ):
            continue
        lengths = [() if _is_key(x) else x.shape[:1] + y.shape[:1] for x, y in leaves]
        differs = [x.shape != y.shape or bool((x != y).any()) for x, y in leaves]
        candidates = [
            (x.size, length)
            for (x, _), length, d in zip(leaves, lengths, differs, strict=True)
            if d and length
        ]
        if candidates:
            _, sizes = max(candidates)
            # Equal floats are model state, even if their length is the batch size.
            # But two single rows often agree, as in a label.
            single = sizes == (1, 1)
            has_rows = [
                length == sizes
                and (d or single or not jnp.issubdtype(x.dtype, jnp.floating))
                for (x, _), length, d in zip(leaves, lengths, differs, strict=True)
            ]
            return _Pair(a, b, has_rows, sizes)
    return None


def scattered(sample: Sequence[Any]) -> Groupings | None:
    """Some rows one by one, and as a single batch. This shows the most.

    With a random key there is none: a row's noise would depend on its position.
    """
    pair = _find_pair(sample)
    if pair is None or any(map(_is_key, jax.tree.leaves(pair.a))):
        return None
    size = min(sum(pair.sizes), _SCATTERED_ROWS)

    def rows(first: int, stop: int) -> Any:
        return pair.combine(lambda x, y: _join(x[:size], y[:size])[first:stop])

    return Groupings([rows(i, i + 1) for i in range(size)], [rows(0, size)], 3e-3)


def exchanged(sample: Sequence[Any]) -> Groupings | None:
    """Two batches, before and after trading rows. Shapes and positions stay."""
    pair = _find_pair(sample)
    if pair is None or pair.sizes == (1, 1):
        return None
    k = max(min(pair.sizes) // 2, 1)
    a = pair.combine(lambda x, y: _join(y[:k], x[k:]))
    b = pair.combine(lambda x, y: _join(x[:k], y[k:]))
    return Groupings([pair.a, pair.combine(lambda x, y: y)], [a, b], 3e-4)


def matters(
    groupings: Groupings, passes: Passes, solve: Callable[[Passes], Any]
) -> bool:
    """Whether the grouping changes the arrays from ``solve`` by more than rounding."""

    def flatten(result: Any) -> np.ndarray:
        return np.concatenate(
            [np.ravel(x).astype(float) for x in jax.tree.leaves(result)]
        )

    def rounding(tree: Any) -> float:
        return 8 * max(float(jnp.finfo(x.dtype).eps) for x in jax.tree.leaves(tree))

    first = passes.over(passes.params, groupings.before)
    result = solve(first)
    before, after = (
        flatten(result),
        flatten(solve(passes.over(passes.params, groupings.after))),
    )
    if not np.isfinite(np.stack([before, after])).all():
        return False
    allowed = max(groupings.tolerance, rounding(result)) * np.linalg.norm(before)
    if np.linalg.norm(after - before) <= allowed:
        return False
    # A result that cancels to 0 keeps the rounding errors of its terms.
    if statistics := [total.value for total in first.statistics()]:
        allowed += rounding(statistics) * np.fmin(np.abs(flatten(statistics)).max(), 1)
    excess = np.linalg.norm(after - before) - allowed

    def sensitivity(units: int) -> Any:
        """An ill-conditioned result moves as much when its inputs are rounded."""
        batches = [_nudge(b, units * (-1) ** i) for i, b in enumerate(groupings.before)]
        nudged = solve(passes.over(_nudge(passes.params, units), batches))
        return np.linalg.norm(flatten(nudged) - before)

    return bool(excess > 0) and all(
        excess > 4 * sensitivity(units) for units in (1, -2, 3)
    )


def _nudge(tree: Any, units: int) -> Any:
    """Moves each float of 32 bits or more by some units in its last place."""

    def nudge(x: jax.Array) -> jax.Array:
        x = jnp.asarray(x)
        wide = x.dtype in (jnp.float32, jnp.float64)
        return x * (1 + units * float(jnp.finfo(x.dtype).eps)) if wide else x

    return jax.tree.map(nudge, tree)
