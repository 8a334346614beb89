"""Computes for the batch alone the outputs in ``aux`` that no marker gives.

A median is one. They start from the values that the loss has used, and so see the
same estimates.
"""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp

from compjax._jaxpr.body import bind
from compjax._jaxpr.graph import Graph, Op, Value
from compjax._jaxpr.primitive import marker_p
from compjax._mark.plan import Plan
from compjax._rows.check import PER_BATCH_REMEDY


def batch_values(
    plan: Plan, reductions: set[Op], env: dict[Value, Any]
) -> dict[Value, Any]:
    """Those outputs, by their values, given the ``env`` of the rewritten trace."""
    graph, own = plan.small, {value: env[value] for value in plan.small.inputs}
    for op in _ancestors(graph, graph.outputs[:1], {}) + _markers(graph):
        if (twin := plan.twins.get(op)) is None:
            continue
        for value, large in zip(op.outputs, twin.outputs, strict=True):
            flow, growth = plan.mixing.known[large], plan.growth.known[large]
            if plan.is_defined(flow, growth) and not growth.constant:
                own[value] = narrow(plan.rescale(env[value], growth, plan.rows), value)

    wanted = [v for v, x in zip(graph.outputs, plan.defined, strict=True) if not x]
    for op in _ancestors(graph, wanted, own):
        inside = [x for body in op.bodies for x in body.every_op()]
        if not op.name.startswith("custom") and any(
            x.eqn.primitive is marker_p or plan.twins.get(x) in reductions
            for x in inside
        ):
            raise ValueError(
                f"The `{op.name}` at {op} gives the loss a mean over rows, and `aux` a "
                f"value that is no function of means. {PER_BATCH_REMEDY}"
            )
        with op.context():
            operands = [own.get(v, v.constant) for v in op.inputs]
            own.update(zip(op.outputs, bind(op.eqn, operands), strict=True))
    return {value: own.get(value, value.constant) for value in wanted}


def _markers(graph: Graph) -> list[Op]:
    return [op for op in graph.ops if op.eqn.primitive is marker_p]


def _ancestors(graph: Graph, values: Sequence[Value], known: Any) -> list[Op]:
    """The operations that compute some values from those that are ``known``."""
    needed, found = set(values), []
    for op in reversed(graph.ops):
        if any(v in needed and v not in known for v in op.outputs):
            found.append(op)
            needed.update(op.inputs)
    return found[::-1]


def is_own(x: Any, value: Value) -> bool:
    """Whether an array has the type that a value of the trace has."""
    return getattr(x, "dtype", value.dtype) == value.dtype


def narrow(x: Any, value: Value) -> Any:
    """The array, with that type."""
    if is_own(x, value):
        return x
    whole = jnp.issubdtype(value.dtype, jnp.integer)
    return (jnp.round(x) if whole else x).astype(value.dtype)
