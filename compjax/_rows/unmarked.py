"""Finds an unmarked sum over rows in which the loss is not linear.

The outermost mean needs no marker. Nor does its count, if it has a mask or weights: the
loss may divide by a sum of the data that it multiplied its terms with.
"""

import functools
import math
import operator
from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp

from compjax._jaxpr.graph import Analysis, Op, Value, firsts
from compjax._jaxpr.primitive import marker_p
from compjax._rows.operations import LINEAR, PRODUCTS, RowAxes, is_sum
from compjax._rows.traces import scalar


class Use(NamedTuple):
    """What is known of one value. Sets are bit masks of the batch's leaves.

    Attributes:
        biased: An unmarked sum in which it is not linear.
        total: One in which it is linear.
        divisor: A count that it was divided by.
        varies: The leaves whose rows it depends on, other than through markers.
        trained: Whether it has a derivative with respect to the parameters.
        weights: Those that masked or weighed each of its terms.
        counted: If it is a sum of data and nothing else, of which.
        owed: What its ``divisor`` counts, until that has weighed it.
    """

    biased: Op | None = None
    total: Op | None = None
    divisor: Op | None = None
    varies: int = 0
    trained: int = 0
    weights: int = 0
    counted: int = 0
    owed: int = 0


_LINEAR = LINEAR | {"cumsum", "dynamic_update_slice", "sub"}
# What keeps a count from 0.
_GUARDS = frozenset("clamp eq ge gt le lt max min ne".split())


class Uses(Analysis[Use]):
    """The analysis of a graph whose row axes are known."""

    def __init__(self, axes: RowAxes) -> None:
        super().__init__()
        self.axes = axes

    def constant(self, value: Value) -> Use:
        return Use()

    def join(self, flows: Sequence[Use]) -> Use:
        if len(flows) == 1:
            return flows[0]
        columns = list(zip(Use(), *flows, strict=True))
        masks = [functools.reduce(operator.or_, x) for x in columns[3:]]
        flow = Use._make(firsts(columns[:3]) + masks)
        pure = not flow.trained and all(x.counted for x in flows if x.varies)
        return flow if pure else flow._replace(counted=0)

    def guarded(self, op: Op, predicate: Use, flow: Use) -> Use:
        if predicate.counted:
            return flow
        return _biased(self.join([predicate, flow]), predicate.varies and flow.total)

    def step(self, op: Op, operands: list[Use]) -> Use:
        flow = self.join(operands)
        if op.eqn.primitive is marker_p:
            return Use(flow.biased, trained=flow.trained)
        if self._is_guard(op):
            return Use(flow.biased)
        if op.name == "random_bits" and self.axes(op.outputs[0]):
            return flow._replace(varies=1)
        flow = self._through(op, operands, flow)
        if op.outputs and not jnp.issubdtype(op.outputs[0].dtype, jnp.inexact):
            flow = flow._replace(trained=0)
        if flow.varies and not op.scope and is_sum(op, self.axes):
            counts = op.name != "dot_general" and not (flow.total or flow.trained)
            return flow._replace(total=flow.total or op, counted=counts * flow.varies)
        return flow

    def _is_guard(self, op: Op) -> bool:
        """Whether it is a test that nearly every batch passes, as for NaN."""
        if any(map(self.axes, op.outputs)):
            return False
        if op.name in ("eq", "ne"):
            a, b = op.inputs
            return a is b or abs(scalar(b) or 0) == math.inf
        return op.name in ("is_finite", "reduce_and", "reduce_or")

    def _through(self, op: Op, operands: list[Use], flow: Use) -> Use:
        name = op.name
        a, b = (operands[0], operands[-1]) if operands else (flow, flow)
        if name == "select_n":
            return _weighed(self.guarded(op, a, self.join(operands[1:])), a)
        if name in ("add", "sub") and a.varies and b.varies:
            return flow._replace(weights=a.weights & b.weights)
        if name in PRODUCTS or (name == "div" and not b.total):
            flow = _biased(flow, (b.varies and a.total) or (a.varies and b.total))
            flow = _biased(flow, name == "div" and b.divisor)
            if a.varies and b.varies:
                flow = _weighed(_weighed(flow, a), b)
            return flow._replace(owed=0) if flow.owed & flow.weights else flow
        if b.counted and (name == "div" or op.params.get("y") == -1):
            top = _weighed(a, a) if name == "div" else Use()
            flow = _biased(_biased(top, b.biased), top.divisor)
            owed = 0 if b.counted & top.weights else b.counted
            return flow._replace(divisor=b.total, owed=owed, counted=0)
        if name in ("gather", "dynamic_slice", "scatter-add"):
            index = self.join(operands[1:2])
            return _biased(flow, index.total or (index.varies and flow.total))
        if name in _LINEAR or (flow.counted and name in _GUARDS):
            return flow
        return _biased(flow, flow.total or flow.divisor)


def _weighed(flow: Use, by: Use) -> Use:
    return flow if by.trained else flow._replace(weights=flow.weights | by.varies)


def _biased(flow: Use, op: object) -> Use:
    return flow._replace(biased=op) if isinstance(op, Op) and not flow.biased else flow
