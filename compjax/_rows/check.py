"""Refuses a loss whose markers do not cover what it does with the batch's rows."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax

from compjax._jaxpr.axes import Names
from compjax._jaxpr.graph import Graph, Op, flatten
from compjax._jaxpr.interpreter import Program
from compjax._jaxpr.primitive import Marking
from compjax._rows import traces
from compjax._rows.growth import Growths
from compjax._rows.leaves import Ties
from compjax._rows.mixing import Fault, Flow, Mixing
from compjax._rows.operations import RowAxes
from compjax._rows.unmarked import Use, Uses

PER_BATCH_REMEDY = "If it is meant for each batch alone, wrap it in compjax.per_batch."
_AXES = (
    "If the rows are not on the first axis of the batch's arrays, say where they are "
    "with compjax.mark(loss_fn, in_axes)."
)


class Findings(NamedTuple):
    """What a loss does with its rows.

    Attributes:
        problem: Why it cannot be found batch by batch, and what to do, if it cannot.
        random: A marker that averages over a random draw common to the batch's rows.
        checked: Whether the batch's rows were found.
        misplaced: Whether the problem is a marker that does not average over them.
        sequence: Whether a scan carries a value along them, as it would along time.
    """

    problem: str | None = None
    random: Op | None = None
    checked: bool = True
    misplaced: bool = False
    sequence: bool = False

    def require(self) -> None:
        """Raises if there is a problem."""
        if self.problem:
            raise ValueError(self.problem)


def misplaced(fault: Fault) -> str:
    """The message for a marker that does not average over all the batch's rows."""
    kind = fault.op.params["marker"].kind
    return (
        f"The {kind} marker at {fault.op} {fault.does}, so each place in the batch "
        "would have an estimate of its own. Average over all the rows at once: include "
        "their axis in `axis=`, or name it in `vmap` and pass axis_name=. For a mean "
        "within each example use jnp.mean, and for one that each example has over the "
        "others, pass index= for a table. For micro-batches, use optax.MultiSteps."
    )


def mixes(fault: Fault) -> str:
    """The message for an operation that is no function of means."""
    return (
        f"The {fault}. That is no function of means over rows, so no estimate gives "
        f"its value on all the data. {PER_BATCH_REMEDY} Pairs of rows need a table."
    )


def examine(
    loss_fn: Callable[[Any, Any], Any],
    program: Program,
    params: Any,
    batch: Any,
    names: Names = (),
    exact: bool = False,
) -> Findings:
    """Examines the loss that ``program`` traced, with one more trace.

    Training forgives what only ``exact`` answers cannot: an outermost sum, for one.
    """
    small, count = flatten(program.jaxpr), len(jax.tree.leaves(params))
    lengths = (n for op in small.every_op() for v in op.outputs for n in v.shape)
    if any(map(jax.export.is_symbolic_dim, lengths)):
        return Findings(checked=False)
    ties, args = Ties(small, count), (params, batch)
    tables = any(marker.size is not None for marker in program.markers)

    def on(axis: int, averaged: bool = False) -> Findings:
        own = functools.partial(ties.axes, ties.rows(axis, averaged))
        axes = [axis if axis in own(v) else None for v in small.inputs]
        axes[:count] = [None] * count
        if not (rows := traces.unit(args, axes)):
            return Findings(checked=False)
        prime = traces.prime_for(small)
        try:
            large, _ = traces.trace(
                lambda args: loss_fn(*args),
                traces.resized(args, axes, lambda n: prime * n),
                Marking.OFF,
                axis_env=[(name, 1) for name in names],
            )
        except Exception:  # The loss needs its own batch size. The ties must do.
            return _examine(small, own, rows, axes, count, False, exact)
        row_axes = functools.partial(traces.axes_of, prime)
        found = _examine(large, row_axes, prime * rows, axes, count, not tables, exact)
        if found.problem or tables:
            return found
        problem = _growth(small, large, row_axes, (rows, prime * rows), exact)
        return found._replace(problem=problem)

    # The first axis may count time, or views. Only evidence of that lets it be ignored.
    first = on(0)
    if first.sequence:
        second = on(1)
    elif first.misplaced or ties.rows(0, averaged=True):
        return first
    else:
        second = on(1, averaged=True) if first.problem or not first.checked else first
    clean = second.checked and not second.problem
    return second if clean or not first.checked else first


def _examine(
    graph: Graph,
    axes: RowAxes,
    rows: int,
    leaves: traces.Axes,
    params: int,
    strict: bool,
    exact: bool,
) -> Findings:
    """Only if ``strict`` is it a problem to mix rows: a table's loss pairs them."""
    mixing = Mixing(axes, rows)
    flow = mixing.run(graph, [Flow()] * len(leaves))[0]
    if mixing.misplaced:
        return Findings(
            f"{misplaced(mixing.misplaced[0])} {_AXES}",
            misplaced=True,
            sequence=mixing.sequence,
        )
    args = [
        Use(varies=(x is not None) << k + 1, trained=k < params)
        for k, x in enumerate(leaves)
    ]
    use = Uses(axes).run(graph, args)[0]
    fault = flow.fault or ((flow.doubt or flow.position) if exact else None)
    if strict and fault:
        return Findings(f"{mixes(fault)} {_AXES}", sequence=mixing.sequence)
    unmarked = use.biased or (use.divisor if use.owed or exact else None)
    if unmarked and len(axes(unmarked.inputs[0])) < 2:
        return Findings(
            f"The sum or mean over rows at {unmarked} is unmarked, and the loss is not "
            "linear in it, so each batch would put its own value in place of the whole "
            "data's. Wrap the loss in compjax.mark, or write compjax.mean there. "
            f"{PER_BATCH_REMEDY} {_AXES}"
        )
    if strict and (peak := mixing.peak(flow)):
        return Findings(mixes(peak))
    return Findings(random=next(iter(mixing.random), None))


def _growth(
    small: Graph, large: Graph, axes: RowAxes, rows: tuple[int, int], exact: bool
) -> str | None:
    try:
        growths = Growths(axes, traces.align(large, small), rows)
    except traces.Mismatch:
        return None
    loss = growths.outputs(large, small)[0]
    blamed = loss.corrected or ((loss.unknown or loss.inexact) if exact else None)
    if exact and not blamed and not loss.flat:
        grown = (op for op in large.ops for v in op.outputs if not growths.read(v).flat)
        blamed = next(grown, large.ops[-1])
    if blamed is None:
        return None
    return (
        f"The loss depends on the number of rows, at {blamed}, and a batch has fewer "
        "than the whole data. Wrap the loss in compjax.mark, or write it with means "
        f"and with no len() or shape of the batch. {PER_BATCH_REMEDY}"
    )
