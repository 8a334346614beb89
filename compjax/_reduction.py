"""Reduces a batch to a statistic with ordinary `jnp` code, and marks the result."""

import math
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike
from numpy.lib.array_utils import normalize_axis_tuple

from compjax import _axes, _rates, _statistics
from compjax._primitive import SCOPE, Tag, mark
from compjax._rates import Rate
from compjax._statistics import LogMeanExp, Mean, Moments, Parts

Axis = int | Sequence[int] | None


class Options(NamedTuple):
    """The keywords that every marker takes, and the layers' ``axis_index_groups``."""

    name: str | None = None
    rate: Rate | None = None
    axis_name: Hashable | None = None
    groups: Any = None


def inexact(x: ArrayLike) -> jnp.dtype:
    """The type of ``jnp.mean(x)``."""
    dtype = jnp.result_type(x)
    if jnp.issubdtype(dtype, jnp.inexact):
        return dtype
    return jnp.dtype(jnp.float64 if dtype.itemsize == 8 else jnp.float32)


def widen(x: ArrayLike) -> jax.Array:
    """``x`` in floating point of at least 32 bits."""
    x = jnp.asarray(x)
    dtype = inexact(x)
    return x.astype(dtype if dtype.itemsize >= 4 else jnp.float32)


def broadcast(argument: str, x: ArrayLike, shape: tuple[int, ...]) -> jax.Array:
    """Broadcasts a marker's argument to the shape of the marked array."""
    x = jnp.asarray(x)
    try:
        return jnp.broadcast_to(x, shape)
    except ValueError:
        raise ValueError(
            f"`{argument}` has shape {x.shape}, which does not broadcast to the "
            f"marked array's shape {shape}. For one value per row, add trailing "
            f"axes: {argument}[:, None]."
        ) from None


def as_mask(where: ArrayLike, shape: tuple[int, ...]) -> jax.Array:
    """``where`` as booleans of the given shape."""
    mask = broadcast("where", where, shape)
    if jnp.issubdtype(mask.dtype, jnp.inexact):
        raise TypeError(
            f"`where` must be boolean, but has type {mask.dtype}. Pass `mask > 0`, or "
            "for weights write mean(weights * x) / mean(weights)."
        )
    return mask.astype(bool)


@jax.named_scope(SCOPE)
def reduce(
    kind: Mean,
    x: ArrayLike,
    axis: Axis,
    where: ArrayLike | None,
    keepdims: bool,
    options: Options,
) -> tuple[Parts, jax.Array | None]:
    """The marked statistic of ``x``, and with a mask the count behind each entry."""
    x = widen(x)
    axes = normalize_axis_tuple(range(x.ndim) if axis is None else axis, x.ndim)
    mask = None if where is None else as_mask(where, x.shape)
    is_complex = jnp.iscomplexobj(x)
    if is_complex:
        if isinstance(kind, LogMeanExp):
            raise TypeError("logmeanexp needs real values, but got complex ones.")
        x = jnp.stack([x.real, x.imag], -1)
        mask = None if mask is None else jnp.stack([mask, mask], -1)

    total = math.prod(x.shape[i] for i in axes)
    statistic, weight = _statistic(kind, x, axes, mask, total)
    statistic, weight = pool_and_mark(kind, statistic, weight, total, options)

    if is_complex:
        centre, *variance = statistic
        centre = lax.complex(centre[..., 0], centre[..., 1])
        statistic = (centre, *(part.sum(-1) for part in variance))
        weight = None if weight is None else weight[..., 0]
    if keepdims:
        statistic = tuple(jnp.expand_dims(part, axes) for part in statistic)
    return statistic, weight


def _statistic(
    kind: Mean, x: jax.Array, axes: tuple[int, ...], mask: jax.Array | None, total: int
) -> tuple[Parts, jax.Array | None]:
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
            parts.append(
                _statistics.variance(lambda c: select(x - c, 0), parts[0], average)
            )
    weight = None if count is None else count.squeeze(axes)
    return tuple(part.squeeze(axes) for part in parts), weight


def pool_and_mark(
    kind: Mean,
    statistic: Parts,
    weight: jax.Array | None,
    total: int | None,
    options: Options,
) -> tuple[Parts, jax.Array | None]:
    """Pools a statistic over the named axes, and passes it through the primitive."""
    name, rate, axis_name, groups = options
    if name is not None and not isinstance(name, str):
        raise TypeError(f"A marker's name must be a string, but got {name!r}.")
    names = _axes.names(axis_name)
    if not groups:
        names = tuple(dict.fromkeys(names + _axes.split_over.value))
    if names:
        statistic, weight = _statistics.pool(kind, statistic, weight, names, groups)
        total = total and total * (len(groups[0]) if groups else lax.axis_size(names))
    pooled = () if groups else names
    tag = Tag(kind, total, weight is not None, name, _rates.static(rate), pooled)
    return mark(statistic, weight, tag), weight
