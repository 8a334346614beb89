"""Reads off a traced loss how each marker relates to the batch and to the loss."""

import functools
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from compjax._interpreter import Body, Marker, Program, scan_layout, source_line, walk
from compjax._primitive import SCOPE, unpack

# Operations whose derivative does not depend on their operands. One left out only
# means that a cotangent is averaged when it need not be.
_LINEAR = frozenset(
    "add add_any broadcast_in_dim concatenate convert_element_type neg psum "
    "psum_invariant pvary reduce_sum reshape slice squeeze sub transpose".split()
)


class Role(NamedTuple):
    """A marker's part in the loss.

    Attributes:
        differentiable: Whether the loss has a derivative with respect to it.
        noisy: Whether that depends on the batch, other than through estimates.
        total: The number of values behind each entry, selected or not.
        rows: The length of the longest batch array that it depends on.
        trained: Whether the statistic depends on the parameters.
    """

    differentiable: bool
    noisy: bool
    total: int
    rows: int
    trained: bool


class Analysis(NamedTuple):
    """How a loss is built from its markers.

    Attributes:
        roles: Each marker's part.
        direct: Whether the loss depends on the batch other than through markers.
        depth: The longest chain of markers that feed each other, if it was asked for.
    """

    roles: list[Role]
    direct: bool
    depth: int


class _Flow(NamedTuple):
    """What is known of one value. Sets of markers are bit masks."""

    rows: int = 0  # The longest batch array that it depends on directly; 0 for none.
    reached: int = 0  # The markers with respect to which it has a derivative.
    noisy: int = 0  # Those for which that derivative depends on the batch.
    depth: int = 0  # The longest chain of markers that leads to it.
    trained: bool = False  # Whether it depends on the parameters.


def analyse(program: Program, params: Any, batch: Any, depth: bool = False) -> Analysis:
    """Analyses a loss traced at the given arguments.

    Finding the ``depth`` takes time in proportion to the length of each scan.
    """
    counted: dict[int, int] = {}
    inputs: dict[int, _Flow] = {}
    depths = {0}

    def run(body: Body, args: Sequence[_Flow]) -> list[_Flow]:
        return walk(body, args, lambda _: _Flow(), apply)

    def apply(eqn: Any, site: Any, operands: list[_Flow]) -> Sequence[_Flow]:
        name = eqn.primitive.name
        if site is None:
            flow = _through(name, operands)
            return [
                flow if _has_derivative(v.aval) else _constant(flow)
                for v in eqn.outvars
            ]
        if isinstance(site, Marker):
            counted[site.index] = (unpack(operands, site.tag)[1] or _Flow()).rows
            flow = _through(name, operands)
            inputs[site.index] = flow
            reached = flow.reached | 1 << site.index
            rows = 0 if site.tag.size is None else flow.rows
            flow = flow._replace(rows=rows, reached=reached, depth=flow.depth + depth)
            depths.add(flow.depth)
            return [flow] * site.parts
        if name == "cond":  # The predicate counts as an operand of all that it guards.
            predicate, *rest = operands
            rest = [_through(name, [predicate, flow]) for flow in rest]
            branches = zip(*(run(body, rest) for body in site), strict=True)
            return [_through(name, [predicate, *flows]) for flows in branches]
        if name == "scan":
            start, size = scan_layout(eqn)
            for _ in range(max(eqn.params["length"], 1)):
                outputs = run(site[0], operands)
                carry = operands[start : start + size]
                joined = [_join(pair) for pair in zip(carry, outputs, strict=False)]
                if joined == carry:
                    break
                operands[start : start + size] = joined
            return joined + outputs[size:]
        return run(site[0], operands)

    args = [_Flow(trained=True) for _ in jax.tree.leaves(params)]
    args += [_Flow(max((1, *jnp.shape(x)[:1]))) for x in jax.tree.leaves(batch)]
    loss = run(program.body, args)[0]
    roles = [
        Role(
            differentiable=bool(loss.reached >> m.index & 1),
            noisy=bool(loss.noisy >> m.index & 1),
            # An array passed to `track` as its count is a count of the batch's rows.
            total=max(counted[m.index], 1) if m.tag.total is None else m.tag.total,
            rows=inputs[m.index].rows,
            trained=inputs[m.index].trained,
        )
        for m in program.markers
    ]
    return Analysis(roles, loss.rows > 0, max(depths))


def batch_reductions(small: Body, large: Body) -> list[str]:
    """The lines that reduce over the batch with no marker, from traces at two sizes."""

    def shapes(variables: Sequence[Any]) -> list[Any]:
        return [getattr(v.aval, "shape", None) for v in variables]

    if len(small.jaxpr.eqns) != len(large.jaxpr.eqns):
        return []
    lines = []
    for position, (a, b) in enumerate(
        zip(small.jaxpr.eqns, large.jaxpr.eqns, strict=True)
    ):
        sites = small.sites.get(position), large.sites.get(position)
        if isinstance(sites[0], list) and isinstance(sites[1], list):
            for bodies in zip(sites[0], sites[1], strict=False):
                lines += batch_reductions(*bodies)
        elif (
            shapes(a.invars) != shapes(b.invars)
            and shapes(a.outvars) == shapes(b.outvars)
            and SCOPE not in str(a.source_info.name_stack)
        ):
            lines.append(source_line(a))
    return list(dict.fromkeys(lines))


def _has_derivative(aval: Any) -> bool:
    return jnp.issubdtype(getattr(aval, "dtype", float), jnp.inexact)


def _constant(flow: _Flow) -> _Flow:
    return flow._replace(reached=0, noisy=0)


def _join(flows: Iterable[_Flow]) -> _Flow:
    return functools.reduce(
        lambda a, b: _Flow(
            max(a.rows, b.rows),
            a.reached | b.reached,
            a.noisy | b.noisy,
            max(a.depth, b.depth),
            a.trained or b.trained,
        ),
        flows,
        _Flow(),
    )


def _through(primitive: str, operands: Sequence[_Flow]) -> _Flow:
    """What is known of the result of an operation with no markers inside."""
    flow = _join(operands)
    if primitive == "stop_gradient":
        return _constant(flow)
    if primitive in _LINEAR or not flow.rows:
        return flow
    if primitive == "mul":  # The derivative for one factor is the other factor.
        a, b = operands
        noisy = (a.reached if b.rows else 0) | (b.reached if a.rows else 0)
        return flow._replace(noisy=flow.noisy | noisy)
    return flow._replace(noisy=flow.reached)
