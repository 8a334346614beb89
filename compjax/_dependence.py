"""Reads off a traced loss how each marker relates to the batch and to the loss."""

import functools
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from compjax._interpreter import Body, Marker, Program, scan_layout, walk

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
    """

    differentiable: bool
    noisy: bool
    total: int


class _Flow(NamedTuple):
    """What is known of one value. Sets of markers are bit masks."""

    rows: int = 0  # The longest batch array that it depends on directly; 0 for none.
    reached: int = 0  # The markers with respect to which it has a derivative.
    noisy: int = 0  # Those for which that derivative depends on the batch.


def roles(program: Program, params: Any, batch: Any) -> list[Role]:
    """The role of each marker of ``program``, a loss traced at the given arguments."""
    counted: dict[int, int] = {}

    def run(body: Body, args: Sequence[_Flow]) -> list[_Flow]:
        return walk(body, args, lambda _: _Flow(), apply)

    def apply(eqn: Any, site: Any, operands: list[_Flow]) -> Sequence[_Flow]:
        name = eqn.primitive.name
        if site is None:
            flow = _through(name, operands)
            return [
                flow if _has_derivative(v.aval) else _Flow(flow.rows)
                for v in eqn.outvars
            ]
        if isinstance(site, Marker):
            counted[site.index] = operands[-1].rows
            flow = _through(name, operands)
            return [_Flow(0, flow.reached | 1 << site.index, flow.noisy)] * site.parts
        if name == "cond":
            branches = zip(*(run(body, operands[1:]) for body in site), strict=True)
            outputs = [_join(flows) for flows in branches]
            if operands[0].rows:
                return [_through(name, [operands[0], flow]) for flow in outputs]
            return outputs
        if name == "scan":
            start, size = scan_layout(eqn)
            while True:
                outputs = run(site[0], operands)
                carry = operands[start : start + size]
                joined = [_join(pair) for pair in zip(carry, outputs, strict=False)]
                if joined == carry:
                    return joined + outputs[size:]
                operands[start : start + size] = joined
        return run(site[0], operands)

    args = [_Flow() for _ in jax.tree.leaves(params)]
    args += [_Flow(max((1, *jnp.shape(x)[:1]))) for x in jax.tree.leaves(batch)]
    loss = run(program.body, args)[0]
    return [
        Role(
            differentiable=bool(loss.reached >> m.index & 1),
            noisy=bool(loss.noisy >> m.index & 1),
            # An array passed to `track` as its count is a count of the batch's rows.
            total=max(counted[m.index], 1) if m.tag.total is None else m.tag.total,
        )
        for m in program.markers
    ]


def _has_derivative(aval: Any) -> bool:
    return jnp.issubdtype(getattr(aval, "dtype", float), jnp.inexact)


def _join(flows: Iterable[_Flow]) -> _Flow:
    return functools.reduce(
        lambda a, b: _Flow(
            max(a.rows, b.rows), a.reached | b.reached, a.noisy | b.noisy
        ),
        flows,
        _Flow(),
    )


def _through(primitive: str, operands: Sequence[_Flow]) -> _Flow:
    """What is known of the result of an operation with no markers inside."""
    flow = _join(operands)
    if primitive == "stop_gradient":
        return _Flow(flow.rows)
    if primitive in _LINEAR or not flow.rows:
        return flow
    if primitive == "mul":  # The derivative for one factor is the other factor.
        a, b = operands
        noisy = (a.reached if b.rows else 0) | (b.reached if a.rows else 0)
        return flow._replace(noisy=flow.noisy | noisy)
    return flow._replace(noisy=flow.reached)
