"""The identity primitive that leaves a marker in a jaxpr."""

import dataclasses
import os
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend import core, source_info_util
from jax.interpreters import ad, batching, mlir

from compjax._rates import Rate
from compjax._statistics import Mean, Parts

# A marker's source line is the user's call, not a line of this package.
source_info_util.register_exclusion(os.path.dirname(__file__) + os.sep)


@dataclasses.dataclass(frozen=True)
class Tag:
    """What a marker tells the transformation that finds it.

    Attributes:
        kind: How the statistic is averaged.
        total: The number of values behind each entry, selected or not. None when
            the marker cannot know it.
        masked: Whether an operand after the statistic counts the selected values.
        name: The user's name for the marker.
        rate: The marker's own rate, if it has one.
        axis_names: The named axes that the statistic is already pooled over.
        size: For a table, its number of rows. The last operands are then `Rows`.
        lanes: The number of leading axes that `jax.vmap` added.
        differentiated: Whether a derivative was taken through the marker.
    """

    kind: Mean
    total: int | None
    masked: bool
    name: str | None
    rate: Rate | None
    axis_names: tuple[Hashable, ...]
    size: int | None = None
    lanes: int = 0
    differentiated: bool = False


class Rows(NamedTuple):
    """What a table is told besides the statistic.

    Attributes:
        noise: The sampling variance of each entry, or NaN if it is unknown.
        ids: Each row's place in the table.
    """

    noise: jax.Array
    ids: jax.Array


SCOPE = "compjax"
"""The name scope of a marker's own reductions."""

marker_p = core.Primitive("compjax_marker")
marker_p.multiple_results = True


def mark(
    statistic: Parts, weight: jax.Array | None, rows: Rows | None, tag: Tag
) -> Parts:
    """Returns ``statistic``, unless a compjax transformation replaces it."""
    extras = jax.tree.leaves(jax.lax.stop_gradient((weight, rows)))
    return tuple(marker_p.bind(*statistic, *extras, tag=tag))


def unpack(operands: Sequence[Any], tag: Tag) -> tuple[Parts, Any, Any]:
    """The arguments of `mark`, from the primitive's operands."""
    rest = list(operands)
    rows = None if tag.size is None else Rows(ids=rest.pop(), noise=rest.pop())
    weight = rest.pop() if tag.masked else None
    return tuple(rest), weight, rows


def _identity(*operands: Any, tag: Tag) -> list[Any]:
    return list(unpack(operands, tag)[0])


def _jvp(primals: Sequence[Any], tangents: Sequence[Any], *, tag: Tag) -> Any:
    # The tangent is a mean too, but an unmarked one. The flag lets the interpreter
    # refuse a loss that would go on to use it.
    tag = dataclasses.replace(tag, differentiated=True)
    return marker_p.bind(*primals, tag=tag), _identity(*tangents, tag=tag)


def _batch(axis: Any, operands: Sequence[Any], dims: Sequence[Any], *, tag: Tag) -> Any:
    if all(dim is None for dim in dims):
        outputs = marker_p.bind(*operands, tag=tag)
        return outputs, [None] * len(outputs)
    shared_ids = dims[-1] is None
    ids, operands = (
        operands[-1],
        [
            batching.bdim_at_front(x, dim, axis.size, mesh_axis=axis.explicit_mesh_axis)
            for x, dim in zip(operands, dims, strict=True)
        ],
    )
    if tag.size is None:  # Each lane has its own estimate.
        tag = dataclasses.replace(tag, lanes=tag.lanes + 1)
        outputs = marker_p.bind(*operands, tag=tag)
    elif shared_ids:  # Each lane has its own column of the table.
        columns = [jnp.moveaxis(x, 0, -1) for x in operands[:-1]]
        outputs = [
            jnp.moveaxis(x, -1, 0) for x in marker_p.bind(*columns, ids, tag=tag)
        ]
    else:  # The lanes bring more rows of one table.
        rows = [jax.lax.collapse(x, 0, 2) for x in operands]
        outputs = [x.reshape(operands[0].shape) for x in marker_p.bind(*rows, tag=tag)]
    return outputs, [0] * len(outputs)


def _lower(context: Any, *operands: Any, tag: Tag) -> list[Any]:
    return _identity(*operands, tag=tag)


marker_p.def_impl(_identity)
marker_p.def_abstract_eval(_identity)
ad.primitive_jvps[marker_p] = _jvp
batching.fancy_primitive_batchers[marker_p] = _batch
mlir.register_lowering(marker_p, _lower)
