"""Reads off a traced loss how each marker relates to the batch and to the loss."""

import functools
import operator
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from compjax._jaxpr.body import Body, Site, scan_layout, uses_a_ref, walk
from compjax._jaxpr.interpreter import Program
from compjax._jaxpr.marker import Marker
from compjax._jaxpr.primitive import unpack

LINEAR = frozenset(
    "add add_any broadcast_in_dim concatenate convert_element_type neg psum "
    "psum_invariant pvary reduce_sum reshape slice squeeze sub transpose".split()
)
"""Linear operations. One left out only means that more is tracked than need be."""


def settings(batch: Any) -> list[bool]:
    """Which of a batch's leaves are *settings*: floating scalars beside its rows.

    A loss scale, a temperature and a multiplier are settings.
    """
    leaves = jax.tree.leaves(batch)
    has_rows = any(map(jnp.shape, leaves))
    return [
        has_rows and not jnp.shape(x) and jnp.issubdtype(_dtype(x), jnp.floating)
        for x in leaves
    ]


def divisor(eqn: Any) -> int | None:
    """The position of the operand that an equation divides by, if there is one."""
    name = eqn.primitive.name
    if name == "rsqrt" or (name == "integer_pow" and eqn.params["y"] < 0):
        return 0
    return 1 if name == "div" else None


class Roles(NamedTuple):
    """How a loss is built from its markers.

    Attributes:
        markers: The markers, with their roles filled in.
        direct: Whether the loss depends on the batch other than through markers.
        depth: The longest chain of markers that feed each other, if it was asked for.
    """

    markers: list[Marker]
    direct: bool
    depth: int


class _Flow(NamedTuple):
    """What is known of one value. Sets are bit masks, so flows join by ``|``."""

    batch: int = 0  # Whether it depends on the batch, other than through markers.
    rows: int = 0  # The same, leaving out settings.
    trained: int = 0  # Whether it depends on the parameters.
    read: int = 0  # The markers that it depends on.
    bent: int = 0  # Those in which it is not affine, with a slope free of data.
    weighed: int = 0  # Those whose slope depends on the parameters.
    reached: int = 0  # Those with respect to which it has a derivative.
    noisy: int = 0  # Those for which that derivative depends on the batch.
    chain: int = 0  # As many bits as the longest chain of markers that leads to it.


def analyse(program: Program, params: Any, batch: Any, depth: bool = False) -> Roles:
    """Analyses a loss traced at the given arguments.

    Finding the ``depth`` takes time in proportion to the length of each scan.
    """
    inputs: dict[int, _Flow] = {}
    follows: dict[int, int] = {}
    divisors = [_Flow()]
    stored = [_Flow()]  # All that was written to any `jax.Ref`.

    def run(body: Body, args: Sequence[_Flow]) -> list[_Flow]:
        return walk(body, args, lambda _: _Flow(), apply)

    def apply(eqn: Any, site: Site, operands: list[_Flow]) -> Sequence[_Flow]:
        name = eqn.primitive.name
        if site is None:
            if (position := divisor(eqn)) is not None:
                divisors.append(operands[position])
            flow = _through(name, operands)
            if uses_a_ref(eqn):
                flow = stored[0] = _through(name, [flow, *stored])
            return [
                flow if jnp.issubdtype(_dtype(v.aval), jnp.inexact) else _constant(flow)
                for v in eqn.outvars
            ]
        if isinstance(site, int):
            marker, own = program.markers[site], 1 << site
            seen = unpack(operands, marker)
            if seen.prior is not None:
                operands = operands[: -len(seen.prior)]
                if read := _join(seen.prior).read:
                    follows[site] = read.bit_length() - 1
            inputs[site] = flow = _through(name, operands)
            if marker.size is None:
                flow = flow._replace(batch=0, rows=0)
            flow = flow._replace(
                read=flow.read | own,
                bent=flow.bent | (0 if marker.kind.linear else own),
                reached=flow.reached | own,
                chain=2 * flow.chain + depth,
            )
            return [flow] * len(marker.parts)
        if name == "cond":  # The predicate counts as an operand of all that it guards.
            predicate, *rest = operands
            rest = [_through(name, [predicate, flow]) for flow in rest]
            branches = zip(*(run(body, rest) for body in site), strict=True)
            return [_through(name, [predicate, *flows]) for flows in branches]
        if name == "scan":
            start, size = scan_layout(eqn)
            for _ in range(max(eqn.params["length"], 1)):
                before, outputs = stored[0], run(site[0], operands)
                carry = operands[start : start + size]
                joined = [_join(pair) for pair in zip(carry, outputs, strict=False)]
                if (joined, before) == (carry, stored[0]):
                    break
                operands[start : start + size] = joined
            return joined + outputs[size:]
        return run(site[0], operands)

    args = [_Flow(trained=1) for _ in jax.tree.leaves(params)]
    args += [_Flow(batch=1, rows=not setting) for setting in settings(batch)]
    loss, *aux = run(program.body, args)
    fed, dividing = _join(inputs.values()), _join(divisors).read
    coefficients = loss.weighed & ~(loss.bent | fed.read | _join(aux).read)
    roles = {
        "differentiable": loss.reached,
        "noisy": loss.noisy,
        "nested": (loss.bent | loss.weighed) & ~coefficients,
        "coefficient": coefficients,
        "divisor": dividing,
    }
    markers = [
        m.replace(
            trained=bool(inputs[m.index].trained),
            follows=follows.get(m.index),
            **{role: bool(mask >> m.index & 1) for role, mask in roles.items()},
        )
        for m in program.markers
    ]
    return Roles(markers, bool(loss.batch), fed.chain.bit_length() + bool(markers))


def _dtype(x: Any) -> Any:
    return getattr(x, "dtype", type(x) if isinstance(x, int) else float)


def _constant(flow: _Flow) -> _Flow:
    return flow._replace(reached=0, noisy=0)


def _join(flows: Iterable[_Flow]) -> _Flow:
    return _Flow(*(functools.reduce(operator.or_, x) for x in zip(*flows, strict=True)))


def _times(a: _Flow, b: _Flow) -> _Flow:
    """What is known of ``a`` once it has the slope ``b``."""
    return a._replace(
        bent=a.read if b.rows or b.read else a.bent,
        weighed=a.read if b.trained else a.weighed,
        noisy=a.reached if b.rows else a.noisy,
    )


def _through(primitive: str, operands: Sequence[_Flow]) -> _Flow:
    """What is known of the result of an operation with no markers inside."""
    flow = _join(operands)
    if primitive == "stop_gradient":
        return _constant(flow)
    if primitive in LINEAR:
        return flow
    if primitive == "mul" or (primitive == "div" and not operands[1].read):
        return _join([_times(*operands), _times(*operands[::-1])])
    return flow._replace(
        bent=flow.read, noisy=flow.reached if flow.batch else flow.noisy
    )
