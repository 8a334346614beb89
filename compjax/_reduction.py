"""Reduces a batch to a statistic with ordinary `jnp` code, and marks the result."""

import dataclasses
import functools
import math
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike
from numpy.lib.array_utils import normalize_axis_tuple

from compjax import _axes, _rates, _statistics
from compjax._primitive import SCOPE, Rows, Tag, mark
from compjax._rates import Rate
from compjax._statistics import LogMeanExp, Mean, Moments, Parts, pool_by_count

Axis = int | Sequence[int] | None


class Options(NamedTuple):
    """The keywords that every marker takes, and the layers' ``axis_index_groups``."""

    name: str | None = None
    rate: Rate | None = None
    axis_name: Hashable | None = None
    ids: ArrayLike | None = None
    size: int | None = None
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


def averaged_axes(axis: Axis, ndim: int) -> tuple[int, ...]:
    """A marker's ``axis`` as a tuple, with none negative."""
    return normalize_axis_tuple(range(ndim) if axis is None else axis, ndim)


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
    axes = averaged_axes(axis, x.ndim)
    mask = None if where is None else as_mask(where, x.shape)
    is_complex = jnp.iscomplexobj(x)
    if is_complex:
        if isinstance(kind, LogMeanExp):
            raise TypeError("logmeanexp needs real values, but got complex ones.")
        x = jnp.stack([x.real, x.imag], -1)
        mask = None if mask is None else jnp.stack([mask, mask], -1)

    total = math.prod(x.shape[i] for i in axes)
    statistic, weight = _statistic(kind, x, axes, mask, total)
    noise = None
    if options.ids is not None:
        noise = _noise(kind, *lax.stop_gradient((x, statistic[0])), axes, mask, total)
    statistic, weight = pool_and_mark(kind, statistic, weight, total, options, noise)

    if is_complex:
        centre, *variance = statistic
        centre = lax.complex(centre[..., 0], centre[..., 1])
        statistic = (centre, *(part.sum(-1) for part in variance))
        weight = None if weight is None else weight[..., 0]
    if keepdims:
        statistic = tuple(jnp.expand_dims(part, axes) for part in statistic)
    return statistic, weight


@functools.partial(jax.jit, static_argnames=["kind", "axes", "total"])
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


def _noise(
    kind: Mean,
    x: jax.Array,
    value: jax.Array,
    axes: tuple[int, ...],
    mask: jax.Array | None,
    total: int,
) -> jax.Array:
    """The squared standard error of the statistic ``value``. NaN for a single value."""
    deviations = x - jnp.expand_dims(value, axes)
    if isinstance(kind, LogMeanExp):
        deviations = jnp.expm1(deviations)
    (variance,), count = _statistic(Mean(), jnp.square(deviations), axes, mask, total)
    count = jnp.asarray(total, x.dtype) if count is None else count
    return jnp.where(count > 1, variance / (count - 1), jnp.nan)


def pool_and_mark(
    kind: Mean,
    statistic: Parts,
    weight: jax.Array | None,
    total: int | None,
    options: Options,
    noise: jax.Array | None = None,
) -> tuple[Parts, jax.Array | None]:
    """Pools a statistic over the named axes, and passes it through the primitive."""
    name, rate, axis_name, index, size, groups = options
    if name is not None and not isinstance(name, str):
        raise TypeError(f"A marker's name must be a string, but got {name!r}.")
    names = _axes.names(axis_name)
    pooled = () if groups else tuple(dict.fromkeys(names + _axes.split_over.value))
    tag = Tag(kind, total, weight is not None, name, _rates.static(rate), pooled)
    if index is not None or size is not None:
        noise = jnp.full_like(statistic[0], jnp.nan) if noise is None else noise
        return _mark_rows(statistic, weight, noise, index, size, tag), weight

    if names or pooled:
        over: dict[str, Any] = {
            "axis_name": pooled or names,
            "axis_index_groups": groups,
        }
        add, average, largest = (
            functools.partial(f, **over) for f in (lax.psum, lax.pmean, lax.pmax)
        )
        if weight is None:
            statistic = kind.pool(statistic, average, largest)
        else:
            statistic, weight = pool_by_count(kind, statistic, weight, add, largest)
        shards = len(groups[0]) if groups else lax.axis_size(pooled)
        tag = dataclasses.replace(tag, total=total and total * shards)
    return mark(statistic, weight, None, tag), weight


def _mark_rows(
    statistic: Parts,
    weight: jax.Array | None,
    noise: jax.Array,
    index: Any,
    size: Any,
    tag: Tag,
) -> Parts:
    """Marks a statistic whose leading axes are rows of a table."""
    if index is None or not isinstance(size, int | np.integer) or not 0 < size < 2**31:
        raise ValueError(
            "A table needs both index=, the batch's ids, and size=, the number of ids "
            f"as a Python int from 1 to 2**31 - 1. Got size={size} and index={index}."
        )
    ids, shape = jnp.asarray(index), statistic[0].shape
    if not jnp.issubdtype(ids.dtype, jnp.integer) or ids.shape != shape[: ids.ndim]:
        raise ValueError(
            f"index must hold one integer for each row of the statistic, of shape "
            f"{shape}, but has shape {ids.shape} and type {ids.dtype}. Average over "
            "the other axes only, as in mean(x, axis=1, index=ids, size=n)."
        )
    if ids.dtype.itemsize < 4:
        ids = ids.astype(jnp.int32)  # A narrow type could not be compared with size.

    def to_rows(x: jax.Array) -> jax.Array:
        return lax.collapse(_axes.gather(x, tag.axis_names), 0, ids.ndim + 1)

    tag = dataclasses.replace(tag, size=int(size))
    statistic, weight, rows = jax.tree.map(
        to_rows, (statistic, weight, Rows(noise, ids))
    )
    marked = mark(statistic, weight, rows, tag)
    return tuple(_axes.own(x.reshape(-1, *shape), tag.axis_names) for x in marked)
