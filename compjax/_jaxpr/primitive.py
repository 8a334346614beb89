"""The identity primitive that leaves a marker in a jaxpr."""

import enum
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend import core, source_info_util
from jax.interpreters import ad, batching, mlir

from compjax._jaxpr.marker import Marker

# A marker's source line is the user's call, not a line of this package.
source_info_util.register_exclusion(f"{Path(__file__).parent.parent}{os.sep}")

type Parts = tuple[jax.Array, ...]
"""A statistic's arrays, such as ``(mean,)`` or ``(mean, variance)``."""


class Observation[T](NamedTuple):
    """What a marker sees of one batch: the primitive's operands.

    Attributes:
        statistic: The batch's statistic.
        weight: The number of values behind its entries, unless `Marker.total` says.
        noise: For a table, the sampling variance of each entry, or -1 if unknown.
        ids: For a table, each row's place in it.
        prior: For a layer, its running averages. They have size 1 along the lanes
            that share them.
    """

    statistic: tuple[T, ...]
    weight: Any = None
    noise: Any = None
    ids: Any = None
    prior: Any = None


SCOPE = "compjax"
"""The name scope of a marker's own reductions."""

PER_BATCH = "compjax.per_batch"
"""The name scope of what is meant for each batch alone."""


class Marking(enum.Enum):
    """What a function from `mark` does when it is called."""

    OFF = "calls the loss, outside any transformation"
    NESTED = "calls the loss, for another `mark` to read"
    TRAINING = "marks the loss, for a large data set"
    EXACT = "marks the loss, and needs the number of rows if that matters"


marking = jax.make_user_context(Marking.OFF)
"""A `Marking`, or the number of rows once the exact passes have counted them."""

marker_p = core.Primitive("compjax_marker")
marker_p.multiple_results = True


def bind(seen: Observation[jax.Array], marker: Marker) -> Parts:
    """Returns the statistic, unless a compjax transformation replaces it."""
    extras = jax.tree.leaves(jax.lax.stop_gradient(seen[1:]))
    return tuple(marker_p.bind(*seen.statistic, *extras, marker=marker))


def unpack[T](operands: Sequence[T], marker: Marker) -> Observation[T]:
    """The argument of `bind`, from the primitive's operands."""
    rest, prior = list(operands), None
    if marker.prior:
        rest, prior = rest[:-2], tuple(rest[-2:])
    ids, noise = (None, None) if marker.size is None else (rest.pop(), rest.pop())
    weight = rest.pop() if marker.total is None else None
    return Observation(tuple(rest), weight, noise, ids, prior)


def _identity(*operands: Any, marker: Marker) -> list[Any]:
    return list(unpack(operands, marker).statistic)


def _jvp(primals: Sequence[Any], tangents: Sequence[Any], *, marker: Marker) -> Any:
    # The tangent is a mean too, but an unmarked one. The flag lets the interpreter
    # refuse a loss that would go on to use it.
    marker = marker.replace(differentiated=True)
    return marker_p.bind(*primals, marker=marker), _identity(*tangents, marker=marker)


def _batch(
    axis: Any, operands: Sequence[Any], dims: Sequence[Any], *, marker: Marker
) -> Any:
    pairs, own = list(zip(operands, dims, strict=True)), len(dims) - 2 * marker.prior
    prior = [batching.bdim_at_front(x, dim, 1) for x, dim in pairs[own:]]
    if all(dim is None for dim in dims[:own]):
        outputs = marker_p.bind(*operands[:own], *(x[0] for x in prior), marker=marker)
        return outputs, [None] * len(outputs)
    mapped = [
        batching.bdim_at_front(x, dim, axis.size, mesh_axis=axis.explicit_mesh_axis)
        for x, dim in pairs[:own]
    ]
    if marker.size is None:  # Each lane has its own estimate.
        marker = marker.replace(lanes=marker.lanes + 1)
        outputs = marker_p.bind(*mapped, *prior, marker=marker)
    elif dims[-1] is None:  # The ids are shared: each lane is a column of the table.
        columns = [jnp.moveaxis(x, 0, -1) for x in mapped[:-1]]
        outputs = marker_p.bind(*columns, operands[-1], marker=marker)
        outputs = [jnp.moveaxis(x, -1, 0) for x in outputs]
    else:  # The lanes bring more rows of one table.
        rows = [jax.lax.collapse(x, 0, 2) for x in mapped]
        outputs = marker_p.bind(*rows, marker=marker)
        outputs = [x.reshape(mapped[0].shape) for x in outputs]
    return outputs, [0] * len(outputs)


def _lower(context: Any, *operands: Any, marker: Marker) -> list[Any]:
    return _identity(*operands, marker=marker)


marker_p.def_impl(_identity)
marker_p.def_abstract_eval(_identity)
ad.primitive_jvps[marker_p] = _jvp
batching.fancy_primitive_batchers[marker_p] = _batch
mlir.register_lowering(marker_p, _lower)
