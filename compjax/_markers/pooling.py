"""Combines the statistics of a batch's parts: its shards, or the lanes of a `vmap`."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from compjax._jaxpr import axes as named
from compjax._jaxpr import steering
from compjax._jaxpr.primitive import Parts
from compjax._markers.kinds import Kind, Reduction, Values, divide, spread

type Counted = tuple[Parts, Any]
"""A statistic, and the count of its values. That is None if there is no mask."""


def pool(
    kind: Kind, seen: Counted, add: Reduction, largest: Reduction, number: int = 0
) -> Counted:
    """Combines statistics by reductions across them. With no mask, give ``number``."""
    statistic, weight = seen
    if weight is None:
        equal = Values(lambda x, _: x, lambda x: add(x) / number, largest)
        return kind.pool(statistic, equal), None
    total = add(weight)
    shards = Values(
        keep=lambda x, fill: jnp.where(spread(weight, x) > 0, x, fill),
        average=lambda x: divide(add(spread(weight, x) * x), spread(total, x)),
        largest=largest,
    )
    pooled = kind.pool(statistic, shards)
    return tuple(jnp.where(spread(total, x) > 0, x, 0) for x in pooled), total


def pool_over(kind: Kind, seen: Counted, axes: tuple[int, ...]) -> Counted:
    """Combines the statistics along some of their axes, which stay at size 1."""
    add, largest = (
        functools.partial(f, axis=axes, keepdims=True) for f in (jnp.sum, jnp.max)
    )
    number = math.prod(seen[0][0].shape[i] for i in axes)
    return pool(kind, seen, add, largest, number)


def pool_stacked(kind: Kind, seen: Counted) -> Counted:
    """Combines the statistics along a leading axis."""
    return jax.tree.map(lambda x: x.squeeze(0), pool_over(kind, seen, (0,)))


def pool_named(kind: Kind, seen: Counted, names: named.Names, groups: Any) -> Counted:
    """Combines the statistics along named axes, or within a layer's ``groups``."""
    devices: named.Names = ()
    if kind.centred and not groups and seen[0][0].size <= steering.WIDE:
        devices = named.across_devices(names)
    if others := tuple(name for name in names if name not in devices):
        add, largest = (
            functools.partial(f, axis_name=others, axis_index_groups=groups)
            for f in (lax.psum, lax.pmax)
        )
        number = len(groups[0]) if groups else lax.axis_size(others)
        seen = pool(kind, seen, add, largest, number)
    return pool_stacked(kind, steering.gather(seen, devices)) if devices else seen
