"""Survival analysis."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from compjax._markers.functions import logmeanexp, mean
from compjax.losses._inputs import both, positive, prepare, require


def cox(
    scores: ArrayLike,
    times: ArrayLike,
    events: ArrayLike,
    *,
    grid: ArrayLike,
    size: int,
    where: ArrayLike | None = None,
) -> jax.Array:
    """Minus the Cox partial log-likelihood for each event, with Breslow's ties.

    One marker holds the risk set of every point of a time grid, so no table is needed.

    Args:
        scores: Each example's log hazard ratio.
        times: When its event happened, or when it was censored.
        events: Whether it had the event.
        grid: Points in time, to which times are rounded down. The loss is exact if
            they include every event's time. A step costs batch size times grid size.
        size: The number of examples in the data set. It only adds a constant.
        where: A mask over examples.
    """
    positive(size=size)
    where, scores, rounded, events = prepare(
        where, 1, scores=scores, times=times, events=events
    )
    message = "A time is NaN. Leave its row out with `where=`."
    scores = require(~jnp.isnan(rounded), scores, message)
    times = jnp.asarray(times)  # In its own type: float32 would merge Unix times.
    grid = _in_the_type_of(times, grid)
    at_risk = both(where, times[:, None] >= grid[None])
    message = "An event comes before the first point of the grid. Start the grid at 0."
    scores = require(at_risk[:, 0] | (events == 0), scores, message)

    risk = logmeanexp(
        jnp.broadcast_to(scores[:, None], at_risk.shape), 0, where=at_risk
    )
    share = mean(at_risk, 0, where=None if where is None else where[:, None])
    risk += jnp.log(size * jax.lax.stop_gradient(share))
    own_point = jnp.arange(len(grid))[None] == at_risk.sum(1, keepdims=True) - 1
    return mean(jnp.where(own_point, risk[None], 0).sum(1) - scores, where=events > 0)


def _in_the_type_of(times: jax.Array, grid: Any) -> jax.Array:
    """The sorted grid, rounded as the times were, so that equal ones still are."""
    if not np.ndim(grid):
        raise ValueError(
            f"grid must be an array of points in time, but is the number {grid}. For "
            "n quantiles, pass np.quantile(all_times, np.arange(n) / n)."
        )
    traced = isinstance(grid, jax.core.Tracer)
    xp = jnp if traced else np  # NumPy keeps float64 until it has been rounded.
    grid = xp.sort(xp.ravel(grid))
    if jnp.issubdtype(times.dtype, jnp.integer):
        if jnp.issubdtype(grid.dtype, jnp.floating):  # It may start or end at infinity.
            largest = np.nextafter(float(jnp.iinfo(jnp.result_type(int)).max), 0)
            grid = xp.clip(xp.ceil(grid.astype(float)), -largest, largest)
        return jnp.asarray(grid.astype(int))
    own = grid.astype(times.dtype)
    if not traced and np.any(np.diff(grid)[np.diff(own) == 0] >= 1):
        raise ValueError(
            f"The times are {times.dtype}, in which whole units of the grid round to "
            "one point. Pass them as integers, or subtract the first from both."
        )
    return jnp.asarray(own)
