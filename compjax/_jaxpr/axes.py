"""Named axes over which a batch is split: `shard_map`, `pmap` and `vmap`."""

from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import PartitionSpec

type Names = tuple[Hashable, ...]

split_over = jax.make_user_context(())
"""The axes of the transformation that is tracing its loss. Markers pool over them.

Pooling while tracing lets `shard_map` see that the results are replicated. Unlike a
Python variable, this context is part of the key of JAX's trace caches.
"""


def names(axis_name: Hashable | None) -> Names:
    """None, one name or several, as a tuple."""
    if axis_name is None:
        return ()
    return tuple(axis_name) if isinstance(axis_name, tuple | list) else (axis_name,)


def _varying(x: Any) -> frozenset[Hashable]:
    return jax.typeof(x).manual_axis_type.varying


def varying(x: Any) -> Names:
    """The axes of a `shard_map` along which ``x`` is known to vary."""
    return tuple(sorted(_varying(x), key=str))


def varying_like(x: jax.Array, aval: Any) -> jax.Array:
    """``x``, typed to vary along the axes that a value of a jaxpr does."""
    missing = tuple(aval.manual_axis_type.varying - _varying(x))
    return lax.pcast(x, missing, to="varying") if missing else x


def unchecked(axes: Names) -> Names:
    """The axes along which JAX does not know what varies.

    Along the others, those of a `shard_map` with ``check_vma``, `jax.grad` sums over
    the shards by itself. Along these it gives each shard the gradient of its own loss.
    """
    try:
        return tuple(a for a in axes if a not in _varying(lax.axis_index(a)))
    except NameError as error:
        raise NameError(
            f"axis_name={axes} says that the batch is split over a `shard_map`, `pmap` "
            "or `vmap` axis, but the step is not inside one with that name. Under "
            "`jit` with a sharded batch, leave axis_name out."
        ) from error


def across_devices(axes: Names) -> Names:
    """Those of the axes that belong to a `shard_map` or a `pmap`, not to a `vmap`."""
    manual = jax.sharding.get_abstract_mesh().manual_axes
    return tuple(axis for axis in axes if axis in manual)


def average_varying(x: jax.Array, axes: Names) -> jax.Array:
    """Averages ``x`` over those of the axes along which it is known to vary."""
    return average(x, tuple(axis for axis in axes if axis in _varying(x)))


def average[T](tree: T, axes: Names) -> T:
    """`lax.pmean`, also over no axes."""
    return lax.pmean(tree, axes) if axes else tree


def agreed(x: jax.Array, axes: Names) -> jax.Array:
    """Averages ``x`` over the axes, unless it is known to be the same along them."""
    return average(average_varying(x, axes), unchecked(axes))


def common(x: jax.Array, axes: Names, otherwise: float) -> jax.Array:
    """``x`` if it is the same on every shard."""
    if not axes:
        return x
    highest = lax.pmax(x, axes)
    return jnp.where(highest == lax.pmin(x, axes), highest, otherwise)


def gather(x: jax.Array, axes: Names) -> jax.Array:
    """Stacks the shards' arrays along a new first axis.

    It is a sum of zero-padded arrays, whose result every JAX knows to be replicated.
    """
    if not axes:
        return x[None]
    slots = jnp.arange(lax.axis_size(axes)) == lax.axis_index(axes)
    return lax.psum(jnp.where(slots.reshape(-1, *[1] * x.ndim), x[None], 0), axes)


def own(x: jax.Array, axes: Names) -> jax.Array:
    """The inverse of `gather`."""
    return x[lax.axis_index(axes)] if axes else x.squeeze(0)


def replicate(x: jax.Array) -> jax.Array:
    """Gathers a statistic that an explicit mesh has sharded, for the state."""
    sharding = whole(x)
    return x if sharding is None else jax.sharding.reshard(x, sharding)


def typed_like(x: jax.Array, model: jax.Array) -> jax.Array:
    """The inverse of `replicate`: ``x`` with the type and the sharding of ``model``."""
    sharding = jax.typeof(model).sharding
    x = x if x.dtype == model.dtype else x.astype(model.dtype)
    return jax.sharding.reshard(x, sharding) if any(sharding.spec) else x


def whole(*arrays: jax.Array) -> Any:
    """The replicated sharding, if an explicit mesh has sharded one of the arrays."""
    for x in arrays:
        if any((sharding := jax.typeof(x).sharding).spec):
            return sharding.update(spec=PartitionSpec())
    return None
