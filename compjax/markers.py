"""Markers: statistics that stand for their value over the whole data set.

Outside a compjax transformation each marker is the ordinary statistic of its input.
Inside one it is replaced by a running estimate of the full-data statistic.
"""

import math
import numbers
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike
from numpy.lib.array_utils import normalize_axis_tuple

from compjax import _rates, _statistics
from compjax._primitive import Tag, mark
from compjax._rates import Rate
from compjax._statistics import LogMeanExp, Mean, Moments, Parts

Axis = int | Sequence[int] | None
Level = Callable[[Any, Any, Any], Any]


def mean(
    x: ArrayLike,
    axis: Axis = None,
    *,
    where: ArrayLike | None = None,
    keepdims: bool = False,
    name: str | None = None,
    rate: Rate | None = None,
    axis_name: Hashable | None = None,
) -> jax.Array:
    """Marks a mean over the data set.

    Args:
        x: Values, one or more per example.
        axis: The axes to average, which must include the batch axis. All by default.
        where: A boolean mask that broadcasts to ``x``. Unselected values may be
            anything, NaN included, and get a gradient of exactly 0.
        keepdims: Whether to keep the averaged axes, with size 1.
        name: A name for `summary` and `with_estimates`, unique within the loss.
        rate: A rate for this marker, in place of the transformation's.
        axis_name: A `jax.vmap` or `jax.shard_map` axis, bound inside the loss, to
            average over as well. A tuple names several.

    Returns:
        What `jax.numpy.mean` returns, but 0 where nothing is selected.

    Examples:
        >>> x = jnp.array([1.0, 2.0, 3.0, 6.0])
        >>> print(compjax.mean(x), compjax.mean(x, where=x < 3))
        3.0 1.5
    """
    (value,) = _reduce(Mean(), x, axis, where, keepdims, name, rate, axis_name)
    return value.astype(_inexact(x))


def logmeanexp(
    x: ArrayLike,
    axis: Axis = None,
    *,
    where: ArrayLike | None = None,
    keepdims: bool = False,
    name: str | None = None,
    rate: Rate | None = None,
    axis_name: Hashable | None = None,
) -> jax.Array:
    """Marks ``log(mean(exp(x)))`` over the data set, tracked in the log domain.

    It takes the arguments of `mean`, and is 0 where nothing is selected.

    Examples:
        >>> print(f"{compjax.logmeanexp(jnp.array([100.0, 99.0])):.4f}")
        99.6201
    """
    (value,) = _reduce(LogMeanExp(), x, axis, where, keepdims, name, rate, axis_name)
    return value.astype(_inexact(x))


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
    if isinstance(epsilon, jax.core.Tracer) or not epsilon >= 0:
        raise ValueError(
            f"epsilon must be a fixed number that is 0 or more, but got {epsilon}."
        )
    kind = Moments(float(epsilon))
    centre, variance = _reduce(kind, x, axis, where, keepdims, name, rate, axis_name)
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
    centre, variance = moments(
        x,
        axis,
        where=where,
        keepdims=True,
        epsilon=epsilon,
        name=name,
        rate=rate,
        axis_name=axis_name,
    )
    centred = jnp.asarray(x).astype(centre.dtype) - centre
    if where is not None:  # A NaN pad would reach the gradient through the variance.
        selected = _mask(where, centred.shape)
        centred = jnp.where(selected | jnp.isfinite(centred), centred, 0)
    scale = lax.rsqrt(variance + epsilon).astype(centred.dtype)
    return (centred * scale).astype(_inexact(x))


def track(
    statistic: ArrayLike,
    count: ArrayLike,
    *,
    name: str | None = None,
    rate: Rate | None = None,
    axis_name: Hashable | None = None,
) -> jax.Array:
    """Marks an array that is already an average over ``count`` rows of the batch.

    Use it where the per-example values are too large to form, as for a covariance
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
    value = _widen(statistic)
    if jnp.iscomplexobj(value):
        raise TypeError("track needs a real array. Track .real and .imag apart.")
    if isinstance(count, numbers.Real):
        if not (count >= 0 and float(count).is_integer()):
            raise ValueError(f"count must be a number of rows, but got {count}.")
        total, weight = int(float(count)), None
        value = value if total else jnp.zeros_like(value)
    else:
        total = None
        weight = _broadcast("count", count, value.shape).astype(value.dtype)
        value = jnp.where(weight > 0, value, 0)
    (value,) = _mark(Mean(), (value,), weight, total, name, rate, axis_name)
    return value.astype(_inexact(statistic))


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


def _inexact(x: ArrayLike) -> jnp.dtype:
    """The type of ``jnp.mean(x)``."""
    dtype = jnp.result_type(x)
    if jnp.issubdtype(dtype, jnp.inexact):
        return dtype
    return jnp.dtype(jnp.float64 if dtype.itemsize == 8 else jnp.float32)


def _widen(x: ArrayLike) -> jax.Array:
    """``x`` in floating point of at least 32 bits."""
    x = jnp.asarray(x)
    dtype = _inexact(x)
    return x.astype(dtype if dtype.itemsize >= 4 else jnp.float32)


def _broadcast(argument: str, x: ArrayLike, shape: tuple[int, ...]) -> jax.Array:
    x = jnp.asarray(x)
    try:
        return jnp.broadcast_to(x, shape)
    except ValueError:
        raise ValueError(
            f"`{argument}` has shape {x.shape}, which does not broadcast to the "
            f"marked array's shape {shape}. For one value per row, add trailing "
            f"axes: {argument}[:, None]."
        ) from None


def _mask(where: ArrayLike, shape: tuple[int, ...]) -> jax.Array:
    mask = _broadcast("where", where, shape)
    if jnp.issubdtype(mask.dtype, jnp.inexact):
        raise TypeError(
            f"`where` must be boolean, but has type {mask.dtype}. Pass `mask > 0`, or "
            "for weights write mean(weights * x) / mean(weights)."
        )
    return mask.astype(bool)


def _reduce(
    kind: Mean,
    x: ArrayLike,
    axis: Axis,
    where: ArrayLike | None,
    keepdims: bool,
    name: str | None,
    rate: Rate | None,
    axis_name: Hashable | None,
) -> Parts:
    """Reduces ``x`` to a statistic of the given kind, and marks that."""
    x = _widen(x)
    axes = normalize_axis_tuple(range(x.ndim) if axis is None else axis, x.ndim)
    mask = None if where is None else _mask(where, x.shape)
    is_complex = jnp.iscomplexobj(x)
    if is_complex:
        if isinstance(kind, LogMeanExp):
            raise TypeError("logmeanexp needs real values, but got complex ones.")
        x = jnp.stack([x.real, x.imag], -1)
        mask = None if mask is None else jnp.stack([mask, mask], -1)

    total = math.prod(x.shape[i] for i in axes)
    statistic, weight = _statistic(kind, x, axes, mask, total)
    statistic = _mark(kind, statistic, weight, total, name, rate, axis_name)

    if is_complex:
        centre, *variance = statistic
        centre = lax.complex(centre[..., 0], centre[..., 1])
        statistic = (centre, *(part.sum(-1) for part in variance))
    return tuple(jnp.expand_dims(p, axes) if keepdims else p for p in statistic)


def _statistic(
    kind: Mean, x: jax.Array, axes: tuple[int, ...], mask: jax.Array | None, total: int
) -> tuple[Parts, jax.Array | None]:
    """The statistic of one batch, and with a mask the count behind each entry."""

    def select(values: jax.Array, fill: float) -> jax.Array:
        return values if mask is None else jnp.where(mask, values, fill)

    count = None if mask is None else mask.sum(axes, keepdims=True).astype(x.dtype)
    divisor = max(total, 1) if count is None else jnp.maximum(count, 1)

    def average(values: jax.Array) -> jax.Array:
        return values.sum(axes, keepdims=True) / divisor

    if isinstance(kind, LogMeanExp):
        x = select(x, -jnp.inf)
        top = lax.stop_gradient(x).max(axes, keepdims=True, initial=-jnp.inf)
        value = _statistics.log_average_exp(x, top, average)
        parts = [jnp.where((total if count is None else count) > 0, value, 0)]
    else:
        parts = [average(select(x, 0))]
        if isinstance(kind, Moments):
            parts.append(average(jnp.square(select(x - parts[0], 0))))
    weight = None if count is None else count.squeeze(axes)
    return tuple(part.squeeze(axes) for part in parts), weight


def _mark(
    kind: Mean,
    statistic: Parts,
    weight: jax.Array | None,
    total: int | None,
    name: str | None,
    rate: Rate | None,
    axis_name: Hashable | None,
) -> Parts:
    """Pools a statistic over ``axis_name``, and passes it through the primitive."""
    if name is not None and not isinstance(name, str):
        raise TypeError(f"A marker's name must be a string, but got {name!r}.")
    names: tuple[Hashable, ...] = ()
    if axis_name is not None:
        names = (
            tuple(axis_name) if isinstance(axis_name, tuple | list) else (axis_name,)
        )
        statistic, weight = _statistics.pool(kind, statistic, weight, names)
        total = total and total * lax.axis_size(names)
    tag = Tag(kind, total, weight is not None, name, _rates.static(rate), names)
    return mark(statistic, weight, tag)
