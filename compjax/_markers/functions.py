"""Markers: statistics that stand for their value over the whole data set.

Outside a compjax transformation each marker is the ordinary statistic of its input.
Inside one it is replaced by a running estimate of the full-data statistic.
"""

import numbers
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from compjax._jaxpr.axes import names
from compjax._jaxpr.marker import Marker
from compjax._jaxpr.primitive import Observation
from compjax._markers.kinds import LogMeanExp, Mean, Moments
from compjax._markers.normalization import normalize
from compjax._markers.rates import Rate
from compjax._markers.reduction import (
    Axis,
    averaged_axes,
    broadcast,
    inexact,
    pool_and_mark,
    reduce,
    widen,
)

type Level = Callable[[Any, Any, Any], Any]


def mean(
    x: ArrayLike,
    axis: Axis = None,
    *,
    where: ArrayLike | None = None,
    keepdims: bool = False,
    name: str | None = None,
    rate: Rate | None = None,
    axis_name: Hashable | None = None,
    index: ArrayLike | None = None,
    size: int | None = None,
) -> jax.Array:
    """Marks a mean over the data set.

    Args:
        x: Values, one or more per example.
        axis: The axes to average, which must include the batch axis. All by default.
        where: A boolean mask that broadcasts to ``x``. Unselected values may be
            anything, NaN included, and get a gradient of exactly 0.
        keepdims: Whether to keep the averaged axes, with size 1.
        name: A name for checkpoints, `summary` and `with_estimates`, unique within
            the loss.
        rate: A rate for this marker, in place of the transformation's.
        axis_name: A `jax.vmap` or `jax.shard_map` axis, bound inside the loss, to
            average over as well. A tuple names several.
        index: For a mean that each example has of its own: the batch's ids, one for
            each leading entry of the result. The marker then keeps a table.
        size: The table's number of rows. Ids run from 0 to ``size - 1``.

    Returns:
        What `jax.numpy.mean` returns, but 0 where nothing is selected.

    Examples:
        >>> x = jnp.array([1.0, 2.0, 3.0, 6.0])
        >>> print(compjax.mean(x), compjax.mean(x, where=x < 3))
        3.0 1.5
    """
    marker = Marker(Mean(), name, rate, size, names(axis_name))
    (value,), _ = reduce(marker, x, axis, where, keepdims, index)
    return value.astype(inexact(x))


def logmeanexp(
    x: ArrayLike,
    axis: Axis = None,
    *,
    where: ArrayLike | None = None,
    keepdims: bool = False,
    name: str | None = None,
    rate: Rate | None = None,
    axis_name: Hashable | None = None,
    index: ArrayLike | None = None,
    size: int | None = None,
) -> jax.Array:
    """Marks ``log(mean(exp(x)))`` over the data set, tracked in the log domain.

    It takes the arguments of `mean`, and is 0 where nothing is selected.

    Examples:
        >>> print(f"{compjax.logmeanexp(jnp.array([100.0, 99.0])):.4f}")
        99.6201
    """
    if jnp.iscomplexobj(x):
        raise TypeError("logmeanexp needs real values, but got complex ones.")
    marker = Marker(LogMeanExp(), name, rate, size, names(axis_name))
    (value,), _ = reduce(marker, x, axis, where, keepdims, index)
    return value.astype(inexact(x))


def moments(
    x: ArrayLike,
    axis: Axis = None,
    *,
    where: ArrayLike | None = None,
    keepdims: bool = False,
    epsilon: float = 1e-5,
    name: str | None = None,
    rate: Rate | None = None,
    axis_name: Hashable | None = None,
    index: ArrayLike | None = None,
    size: int | None = None,
) -> tuple[jax.Array, jax.Array]:
    """Marks a mean and a population variance over the data set.

    The two are tracked together and centred, so a large offset does not cancel the
    variance. The other arguments are those of `mean`.

    Args:
        epsilon: The variance below which the loss no longer depends on scale. It
            sets the units of the tracked adjoints, and is not added to the result.

    Returns:
        ``(mean, variance)``, in at least float32.

    Examples:
        >>> print(*compjax.moments(jnp.array([1.0, 2.0, 3.0, 6.0])))
        3.0 3.5
    """
    marker = Marker(Moments(epsilon), name, rate, size, names(axis_name))
    (centre, variance), _ = reduce(marker, x, axis, where, keepdims, index)
    return centre, variance


def standardize(
    x: ArrayLike,
    axis: Axis,
    *,
    where: ArrayLike | None = None,
    epsilon: float = 1e-5,
    name: str | None = None,
    rate: Rate | None = None,
    axis_name: Hashable | None = None,
    index: ArrayLike | None = None,
    size: int | None = None,
) -> jax.Array:
    """Full Normalization: ``(x - mean) / sqrt(variance + epsilon)`` over the data set.

    It takes the arguments of `moments`. Unselected values do not count towards the
    statistics but are standardised like the rest; those that are not finite give 0.

    Returns:
        An array with the shape and the floating-point type of ``x``.

    Examples:
        >>> print(compjax.standardize(jnp.array([7.0, 9.0]), axis=0, epsilon=0))
        [-1.  1.]
    """
    kind = Moments(epsilon)
    marker = Marker(kind, name, rate, size, names(axis_name), smooth=kind.epsilon > 0)
    statistics, _ = reduce(marker, x, axis, where, ids=index)
    axes = averaged_axes(axis, jnp.ndim(x))
    return normalize(x, axes, statistics, float(epsilon), where).astype(inexact(x))


def track(
    statistic: ArrayLike,
    count: ArrayLike,
    *,
    name: str | None = None,
    rate: Rate | None = None,
    axis_name: Hashable | None = None,
    index: ArrayLike | None = None,
    size: int | None = None,
) -> jax.Array:
    """Marks an array that is already an average over ``count`` rows of the batch.

    Use it where the per-example values are too large to form, as for a Gram
    matrix. The other arguments are those of `mean`.

    Args:
        statistic: The average.
        count: The number of rows averaged: an int, or an array that broadcasts to
            ``statistic``, such as ``mask.sum()``.

    Returns:
        ``statistic``, but 0 where ``count`` is 0.

    Examples:
        >>> z = jnp.array([[1.0, 0.0], [1.0, 2.0]])
        >>> print(compjax.track(z.T @ z / len(z), len(z)))
        [[1. 1.]
         [1. 2.]]
    """
    value = widen(statistic)
    if jnp.iscomplexobj(value):
        raise TypeError("track needs a real array. Track .real and .imag apart.")
    total: Any
    if isinstance(count, numbers.Real):
        if not (count >= 0 and float(count).is_integer()):
            raise ValueError(f"count must be a number of rows, but got {count}.")
        total, weight = int(float(count)), None
        value = value if total else jnp.zeros_like(value)
    elif jax.export.is_symbolic_dim(count):  # type: ignore[arg-type]
        total, weight = count, None
    else:
        total = None
        shape = value.shape if jnp.ndim(count) else ()
        weight = broadcast("count", count, shape).astype(value.dtype)
        value = jnp.where(weight > 0, value, 0)
    marker = Marker(Mean(), name, rate, size, names(axis_name), total=total)
    (value,), _ = pool_and_mark(marker, Observation((value,), weight, ids=index))
    return value.astype(inexact(statistic))


def compose(levels: Sequence[Level]) -> Callable[[Any, Any], Any]:
    """Builds a loss from nested levels, the form that Lian and Liu (2019) analyse.

    Args:
        levels: Functions ``f(params, inner, batch)``, innermost first. The first
            gets ``inner=None``. Each but the last returns a pytree of per-example
            values, whose marked mean over axis 0 is the next one's ``inner``. The
            last returns the loss.

    Returns:
        A function ``loss_fn(params, batch)``.

    Examples:
        >>> loss = compjax.compose([
        ...     lambda w, _, x: w * x,
        ...     lambda w, inner, x: (inner - 6) ** 2,
        ... ])
        >>> print(loss(1.0, jnp.array([1.0, 2.0, 3.0, 6.0])))
        9.0
    """
    levels = tuple(levels)
    if not levels or not all(map(callable, levels)):
        raise ValueError(
            "compose needs one or more functions f(params, inner, batch), innermost "
            f"first, but got {levels}."
        )

    def loss_fn(params: Any, batch: Any) -> Any:
        inner = None
        for level in levels[:-1]:
            inner = jax.tree.map(lambda x: mean(x, 0), level(params, inner, batch))
        return levels[-1](params, inner, batch)

    return loss_fn
