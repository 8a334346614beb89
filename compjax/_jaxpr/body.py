"""A jaxpr with its markers located, and a walk through it."""

import collections
import contextlib
import dataclasses
import os
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
from jax.extend import core, source_info_util

from compjax._jaxpr.marker import Marker
from compjax._jaxpr.primitive import marker_p, unpack

type Site = int | list["Body"] | None
"""The index of the marker that an equation is, or the marked bodies that it calls."""


@dataclasses.dataclass(frozen=True)
class Body:
    """A jaxpr with its markers located.

    Attributes:
        jaxpr: The equations.
        consts: The values of its constants.
        sites: The `Site` of each equation that has one, by its position.
        span: The indices of all markers within.
    """

    jaxpr: Any
    consts: Sequence[Any]
    sites: dict[int, Site]
    span: range


def parse(jaxpr: Any) -> tuple[Body, list[Marker]]:
    """Locates a jaxpr's markers, and gives each its key."""
    markers: list[Marker] = []
    body = _parse(jaxpr, markers, _Scope())
    calls: collections.Counter[Any] = collections.Counter()
    keyed: dict[str, Marker] = {}
    for marker in markers:
        family = marker.name, str(marker.kind) if marker.name is None else None
        key, number = marker.name, calls[family]
        calls[family] += 1
        if key is None or (marker.layer and number):
            key = f"{key or marker.kind}#{number}"
        if key in keyed:
            raise ValueError(
                f"The name {key!r} is repeated, at {keyed[key].source} and at "
                f"{marker.source}. Each call of a marker has its own estimate: give "
                "each its own name, or call it once and reuse the result."
            )
        keyed[key] = marker.replace(key=key)
    return body, list(keyed.values())


def scan_layout(eqn: Any) -> tuple[int, int]:
    """The numbers of constants and of carried values among a scan's operands."""
    consts, carry, _ = eqn.params["ft_in"].unpack()
    return len(consts), len(carry)


def source_line(eqn: Any) -> str:
    """The user's file and line that made an equation."""
    place = source_info_util.summarize(eqn.source_info)
    return os.path.basename(re.sub(r"(:\d+)(:\d+)? .*", r"\1", place))


@contextlib.contextmanager
def in_place_of(eqn: Any, info: Any) -> Iterator[None]:
    """Gives new equations the settings of ``eqn`` and the source of ``info``."""
    stack = source_info_util.current_name_stack() + info.name_stack
    with (
        source_info_util.user_context(info.traceback, name_stack=stack),
        eqn.ctx.manager,
    ):
        yield


def uses_a_ref(eqn: Any) -> bool:
    """Whether an equation reads or writes a `jax.Ref`."""
    return any(isinstance(v.aval, jax.ref.AbstractRef) for v in eqn.invars)


def bind(eqn: Any, operands: Sequence[Any]) -> Sequence[Any]:
    """Evaluates one equation."""
    params = eqn.primitive.get_bind_params(eqn.params)
    outputs = eqn.primitive.bind(*operands, **params)
    return outputs if eqn.primitive.multiple_results else [outputs]


def walk(
    body: Body,
    args: Sequence[Any],
    constant: Callable[[Any], Any],
    apply: Callable[[Any, Site, list[Any]], Sequence[Any]],
) -> list[Any]:
    """Passes values of any sort through a body, by ``apply(eqn, site, operands)``."""
    env = dict(zip(body.jaxpr.constvars, map(constant, body.consts), strict=True))
    env.update(zip(body.jaxpr.invars, args, strict=True))

    def read(atom: Any) -> Any:
        return constant(atom.val) if isinstance(atom, core.Literal) else env[atom]

    for position, eqn in enumerate(body.jaxpr.eqns):
        outputs = apply(eqn, body.sites.get(position), [read(v) for v in eqn.invars])
        env.update(zip(eqn.outvars, outputs, strict=True))
    return [read(v) for v in body.jaxpr.outvars]


@dataclasses.dataclass(frozen=True)
class _Scope:
    """What surrounds a body."""

    loops: tuple[int, ...] = ()
    obstacle: str | None = None  # A construct under which markers cannot work.
    unchecked_axes: frozenset[Any] = frozenset()  # Of shard_map(check_vma=False).
    mesh_axes: frozenset[Any] = frozenset()

    def enter(self, eqn: Any) -> "_Scope":
        name, params = eqn.primitive.name, eqn.params
        if name not in ("jit", "remat2", "scan", "cond", "shard_map"):
            obstacle = _OBSTACLES.get(name, f"`{name}`. Move the marker out of it")
            return dataclasses.replace(self, obstacle=self.obstacle or obstacle)
        if name == "scan":
            return dataclasses.replace(self, loops=(*self.loops, params["length"]))
        if name == "shard_map":
            field = "mesh_axes" if params["check_vma"] else "unchecked_axes"
            axes = getattr(self, field) | params["newly_manual_axes"]
            return dataclasses.replace(self, **{field: axes})
        return self


_OBSTACLES = {
    "while": "`while_loop`, whose number of iterations is unknown. Use `lax.scan`, or "
    "`fori_loop` with fixed bounds",
    "custom_jvp_call": "a `custom_jvp` function, whose rule would bypass it. Compute "
    "the marker outside and pass its value in",
    "custom_vjp_call": "a `custom_vjp` function, whose rule would bypass it. Compute "
    "the marker outside and pass its value in",
}
_MAPPED_COND = (
    "a `cond` or `switch` whose predicate is mapped by `vmap`, which runs every "
    "branch in every lane. Compute the marker outside, with the predicate as `where=`"
)


def _parse(closed: Any, markers: list[Marker], scope: _Scope) -> Body:
    """Locates the markers of a jaxpr, and appends them to ``markers``."""
    jaxpr, start = getattr(closed, "jaxpr", closed), len(markers)
    in_mapped_cond = _mapped_cond_positions(jaxpr)
    sites: dict[int, Site] = {}
    for position, eqn in enumerate(jaxpr.eqns):
        here = scope
        if position in in_mapped_cond:
            here = dataclasses.replace(scope, obstacle=_MAPPED_COND)
        if eqn.primitive is marker_p:
            sites[position] = len(markers)
            markers.append(_marker(eqn, len(markers), here))
            continue
        bodies = [
            _parse(sub, markers, here.enter(eqn)) for sub in inner_jaxprs(eqn.params)
        ]
        if any(body.span for body in bodies):
            sites[position] = bodies
    consts = getattr(closed, "consts", ())
    return Body(jaxpr, consts, sites, range(start, len(markers)))


def inner_jaxprs(value: Any) -> list[Any]:
    """Every jaxpr in an equation's parameters."""
    if isinstance(value, core.Jaxpr | core.ClosedJaxpr):
        return [value]
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, tuple | list):
        return [jaxpr for item in value for jaxpr in inner_jaxprs(item)]
    return []


def equations(jaxpr: Any) -> Iterator[Any]:
    """A jaxpr's equations, with those of every jaxpr inside."""
    for eqn in getattr(jaxpr, "jaxpr", jaxpr).eqns:
        yield eqn
        for inner in inner_jaxprs(eqn.params):
            yield from equations(inner)


def _mapped_cond_positions(jaxpr: Any) -> set[int]:
    """The equations that were a branch of a `cond` until `vmap` flattened it.

    Branch k starts at ``select_n(index == k, stop_gradient(x), x)``, and ends at a
    ``select_n`` on that index.
    """
    indices: dict[int, int] = {}  # For a comparison or a broadcast, of what.
    ends: set[int] = set()
    for eqn in jaxpr.eqns:
        name, first = eqn.primitive.name, id(next(iter(eqn.invars), None))
        if name in ("eq", "broadcast_in_dim"):
            indices[id(eqn.outvars[0])] = indices.get(first, first)
        elif name == "select_n" and eqn.invars[0].aval.dtype != bool:
            ends.add(indices.get(first, first))
    stopped: dict[int, int] = {}
    inside: set[int] = set()
    positions: set[int] = set()
    for position, eqn in enumerate(jaxpr.eqns if ends else ()):
        name, operands = eqn.primitive.name, [id(v) for v in eqn.invars]
        if name == "stop_gradient":
            stopped[id(eqn.outvars[0])] = operands[0]
        selects = name == "select_n" and indices.get(operands[0], operands[0]) in ends
        if selects and eqn.invars[0].aval.dtype != bool:
            continue
        starts = selects and stopped.get(operands[1], operands[1]) == operands[-1]
        if starts or not inside.isdisjoint(operands):
            inside.update(map(id, eqn.outvars))
            positions.add(position)
    return positions


def _marker(eqn: Any, index: int, scope: _Scope) -> Marker:
    marker = eqn.params["marker"]
    seen = unpack([v.aval for v in eqn.invars], marker)
    marker = marker.replace(
        index=index,
        source=source_line(eqn),
        loops=scope.loops,
        parts=tuple(part.shape for part in seen.statistic),
        counts=() if seen.weight is None else seen.weight.shape,
        dtype=seen.statistic[0].dtype,
    )

    if scope.obstacle:
        raise ValueError(f"The {marker} cannot be tracked inside {scope.obstacle}.")
    if marker.differentiated:
        raise ValueError(
            f"The {marker} is differentiated inside the loss (by `jax.grad`, `jvp` or "
            "`vjp`), and its derivative would be an untracked mini-batch mean. "
            "Use compjax.input_grad for jax.grad, which holds the statistics fixed, or "
            "compute the marker outside the differentiated function."
        )
    unpooled = scope.unchecked_axes - set(marker.axis_names)
    for operand in eqn.invars if scope.mesh_axes else ():
        unpooled |= scope.mesh_axes & operand.aval.manual_axis_type.varying
    if unpooled:
        raise ValueError(
            f"The {marker} is inside `shard_map`, and may differ from shard to shard. "
            f"Pool it with axis_name={tuple(sorted(unpooled, key=str))}."
        )
    return marker
