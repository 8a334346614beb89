"""Reduces a batch to a statistic with ordinary `jnp` code, and marks the result."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike
from numpy.lib.array_utils import normalize_axis_tuple

from compjax._jaxpr import axes as named
from compjax._jaxpr import steering
from compjax._jaxpr.marker import Marker, Shape
from compjax._jaxpr.primitive import SCOPE, Observation, Parts, bind
from compjax._markers import rates
from compjax._markers.kinds import Kind, Mean, Values, spread
from compjax._markers.pooling import Counted, pool_named, pool_stacked

type Axis = int | Sequence[int] | None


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


def _narrow_mask(where: ArrayLike, shape: Shape, axes: tuple[int, ...]) -> jax.Array:
    """``where``, at size 1 along the statistic's last axes if it is constant there."""
    own = (1,) * (len(shape) - jnp.ndim(where)) + jnp.shape(where)
    last = max((i for i, n in enumerate(own) if n != 1 and i not in axes), default=-1)
    cut = (slice(None if i <= last or i in axes else 1) for i in range(len(shape)))
    return as_mask(where, shape)[tuple(cut)]


@jax.named_scope(SCOPE)
def reduce(
    marker: Marker[Kind],
    x: ArrayLike,
    axis: Axis,
    where: ArrayLike | None,
    keepdims: bool = False,
    ids: ArrayLike | None = None,
    groups: Any = None,
    prior: Parts | None = None,
) -> tuple[Parts, jax.Array | None]:
    """The marked statistic of ``x``, and with a mask the count of its values."""
    x = widen(x)
    axes = averaged_axes(axis, x.ndim)
    mask = None if where is None else _narrow_mask(where, x.shape, axes)
    is_complex = jnp.iscomplexobj(x)
    if is_complex:
        x = jnp.stack([x.real, x.imag], -1)
        mask = None if mask is None else mask[..., None]

    marker = marker.replace(total=math.prod(x.shape[i] for i in axes))
    statistic, weight = statistic_of(marker.kind, x, axes, mask)
    noise = None
    if ids is not None:
        noise = _noise(marker, *lax.stop_gradient((x, statistic[0])), axes, mask)
    seen = Observation(statistic, weight, noise, ids, None if is_complex else prior)
    statistic, weight = pool_and_mark(marker, seen, groups)

    if is_complex:
        centre, *variance = statistic
        centre = lax.complex(centre[..., 0], centre[..., 1])
        statistic = (centre, *(part.sum(-1) for part in variance))
    if keepdims:
        statistic = tuple(jnp.expand_dims(part, axes) for part in statistic)
    return statistic, weight


@functools.partial(jax.jit, static_argnames=["kind", "axes"])
def statistic_of(
    kind: Kind, x: jax.Array, axes: tuple[int, ...], mask: jax.Array | None
) -> Counted:
    """The statistic over ``axes``, 0 where it has no values, and a mask's count.

    The count lacks the last axes, where the mask has size 1.
    """
    narrow = (
        math.prod(n for i, n in enumerate(x.shape) if i not in axes) <= steering.WIDE
    )
    shards = steering.shards(x, axes[0]) if kind.centred and axes and narrow else 1
    if shards == 1:
        return _statistic(kind, x, axes, mask)

    def split(x: jax.Array) -> jax.Array:
        before, (length, *after) = x.shape[: axes[0]], x.shape[axes[0] :]
        return x.reshape(*before, shards, length // shards, *after)

    each = jax.vmap(lambda x, mask: _statistic(kind, x, axes, mask), axes[0])
    return pool_stacked(kind, steering.replicate(each(*jax.tree.map(split, (x, mask)))))


def _statistic(
    kind: Kind, x: jax.Array, axes: tuple[int, ...], mask: jax.Array | None
) -> Counted:
    total = math.prod(x.shape[i] for i in axes)
    count = None if mask is None else mask.sum(axes, keepdims=True).astype(x.dtype)
    divisor = max(total, 1) if count is None else jnp.maximum(count, 1)
    values = Values(
        keep=lambda x, fill: x if mask is None else jnp.where(mask, x, fill),
        average=lambda x: x.sum(axes, keepdims=True) / divisor,
        largest=lambda x: x.max(axes, keepdims=True, initial=-jnp.inf),
        typical=lambda x: steering.typical(x, axes) if mask is None else None,
    )
    parts = kind.reduce(x, values)
    if count is not None or not total:
        parts = tuple(
            jnp.where((0 if count is None else count) > 0, p, 0) for p in parts
        )
    weight = None if count is None else count.squeeze(axes)
    while weight is not None and weight.shape[-1:] == (1,):
        weight = weight.squeeze(-1)
    return tuple(part.squeeze(axes) for part in parts), weight


def _noise(
    marker: Marker[Kind],
    x: jax.Array,
    value: jax.Array,
    axes: tuple[int, ...],
    mask: jax.Array | None,
) -> jax.Array:
    """The squared standard error of the statistic ``value``. -1 for a single value."""
    errors = marker.kind.errors(x - jnp.expand_dims(value, axes))
    (variance,), count = statistic_of(Mean(), jnp.square(errors), axes, mask)
    count = jnp.asarray(marker.total, x.dtype) if count is None else count
    count = spread(count, variance)
    return jnp.where(count > 1, variance / jnp.maximum(count - 1, 1), -1)


def pool_and_mark(
    marker: Marker[Kind], seen: Observation[jax.Array], groups: Any = None
) -> tuple[Parts, jax.Array | None]:
    """Pools a statistic over the named axes, and passes it through the primitive.

    ``groups`` is a layer's ``axis_index_groups``.
    """
    if marker.name is not None and not isinstance(marker.name, str):
        raise TypeError(f"A marker's name must be a string, but got {marker.name!r}.")
    names, (statistic, weight, _, ids, prior) = marker.axis_names, seen
    pooled = () if groups else tuple(dict.fromkeys(names + named.split_over.value))
    total = marker.total if weight is None else None
    marker = marker.replace(
        rate=rates.static(marker.rate), axis_names=pooled, total=total
    )
    if ids is not None or marker.size is not None:
        return _mark_rows(marker, seen), weight

    if names or pooled:
        statistic, weight = pool_named(
            marker.kind, (statistic, weight), pooled or names, groups
        )
        if total is not None:
            shards = len(groups[0]) if groups else lax.axis_size(pooled)
            marker = marker.replace(total=total * shards)
    if prior is not None:
        prior = tuple(named.agreed(x.astype(statistic[0].dtype), pooled) for x in prior)
    marker = marker.replace(prior=prior is not None)
    return bind(Observation(statistic, weight, prior=prior), marker), weight


def _mark_rows(marker: Marker[Kind], seen: Observation[jax.Array]) -> Parts:
    """Marks a statistic whose leading axes are rows of a table."""
    (statistic, weight, noise, index, _), size = seen, marker.size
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

    weight = (
        None
        if weight is None
        else jnp.broadcast_to(spread(weight, statistic[0]), shape)
    )
    noise = jnp.full_like(statistic[0], -1) if noise is None else noise

    def to_rows(x: jax.Array) -> jax.Array:
        return lax.collapse(named.gather(x, marker.axis_names), 0, ids.ndim + 1)

    rows = jax.tree.map(to_rows, Observation(statistic, weight, noise, ids))
    marked = bind(rows, marker.replace(size=int(size)))
    return tuple(named.own(x.reshape(-1, *shape), marker.axis_names) for x in marked)
