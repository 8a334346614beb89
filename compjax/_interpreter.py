"""Finds the markers in a function's jaxpr, and runs it with each one replaced.

A Python-level context could not do this: JAX's trace caches skip the Python code of
an inner `jit`, `scan` or `checkpoint` that was traced before.
"""

import dataclasses
import functools
import os
import re
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core, source_info_util
from jax.sharding import PartitionSpec

from compjax._primitive import Tag, marker_p, unpack
from compjax._statistics import Parts


@dataclasses.dataclass(frozen=True)
class Marker:
    """One marker of a traced function.

    Attributes:
        index: Its position in the order of tracing.
        tag: What it says about itself.
        source: The user's file and line.
        loops: The lengths of the scans around it, outermost first.
        local_shape: The statistic's shape within one iteration of those.
        dtype: The statistic's type.
        parts: The number of arrays in the statistic.
    """

    index: int
    tag: Tag
    source: str
    loops: tuple[int, ...]
    local_shape: tuple[int, ...]
    dtype: jnp.dtype
    parts: int

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the marker's estimate."""
        if self.tag.size is None:
            return self.loops + self.local_shape
        return (*self.loops, self.tag.size, *self.local_shape[1:])

    def __str__(self) -> str:
        name = "" if self.tag.name is None else f" {self.tag.name!r}"
        return f"{self.tag.kind} marker{name} at {self.source}"


@dataclasses.dataclass(frozen=True)
class Body:
    """A jaxpr with its markers located.

    Attributes:
        jaxpr: The equations.
        consts: The values of its constants.
        sites: By equation, the marker that it is or the marked bodies that it calls.
        span: The indices of all markers within.
        unused: The positions of equations to leave out.
    """

    jaxpr: Any
    consts: Sequence[Any]
    sites: dict[int, "Marker | list[Body]"]
    span: range
    unused: frozenset[int] = frozenset()


Handler = Callable[[Marker, Any, Parts, Any, Any], tuple[Parts, Any]]
"""``handler(marker, given, statistic, weight, rows) -> (replacement, result)``."""

_Trees = dict[int, Any]  # A pytree for each marker, by index.


class Program:
    """A function traced at given arguments.

    Attributes:
        body: Its jaxpr.
        markers: Its markers, in the order of tracing.
        output: The shapes and types that it returns.
    """

    def __init__(
        self, fn: Callable[..., Any], *args: Any, bind: Sequence[Any] = ()
    ) -> None:
        # The fresh lambda keeps JAX from reusing a trace with stale closed-over values.
        trace = jax.make_jaxpr(
            lambda *args: fn(*args),
            axis_env=[(name, 1) for name in bind],
            return_shape=True,
        )
        jaxpr, self.output = trace(*args)
        self.markers: list[Marker] = []
        self.body = _parse(jaxpr, self.markers, _Scope())

        named: dict[str | None, Marker] = {}
        for marker in self.markers:
            first = named.setdefault(marker.tag.name, marker)
            if marker.tag.name is not None and first is not marker:
                raise ValueError(
                    f"The name {marker.tag.name!r} is repeated, at {first.source} and "
                    f"at {marker.source}. Each call of a marker has its own estimate: "
                    "give each its own name, or call it once and reuse the result."
                )

    def run(
        self, handler: Handler, given: Sequence[Any], blanks: Sequence[Any], *args: Any
    ) -> tuple[Any, list[Any]]:
        """Evaluates the function with ``handler`` in place of each marker.

        Args:
            handler: Computes a marker's replacement, and a result to hand out.
            given: For each marker, a pytree for the handler. Its arrays lead with
                the axes `Marker.loops`, which the handler does not see.
            blanks: For each marker, the result if it is in a branch not taken.
            *args: The arguments, shaped as when traced.

        Returns:
            The function's output and each marker's result, stacked over its loops.
        """
        outputs, results = _run_all(self.body, handler, given, blanks, args)
        return jax.tree.unflatten(jax.tree.structure(self.output), outputs), results

    def probe(
        self, handler: Handler, given: Sequence[Any], blanks: Sequence[Any], *args: Any
    ) -> list[Any]:
        """The results of `run`, without the work and effects that feed no marker."""
        return _run_all(_prune(self.body, []), handler, given, blanks, args)[1]


def scan_layout(eqn: Any) -> tuple[int, int]:
    """The numbers of constants and of carried values among a scan's operands."""
    consts, carry, _ = eqn.params["ft_in"].unpack()
    return len(consts), len(carry)


def source_line(eqn: Any) -> str:
    """The user's file and line that made an equation."""
    place = source_info_util.summarize(eqn.source_info)
    return os.path.basename(re.sub(r"(:\d+)(:\d+)? .*", r"\1", place))


def walk(
    body: Body,
    args: Sequence[Any],
    constant: Callable[[Any], Any],
    apply: Callable[[Any, "Marker | list[Body] | None", list[Any]], Sequence[Any]],
) -> list[Any]:
    """Passes values of any sort through a body, by ``apply(eqn, site, operands)``."""
    env = dict(zip(body.jaxpr.constvars, map(constant, body.consts), strict=True))
    env.update(zip(body.jaxpr.invars, args, strict=True))

    def read(atom: Any) -> Any:
        return constant(atom.val) if isinstance(atom, core.Literal) else env.get(atom)

    for position, eqn in enumerate(body.jaxpr.eqns):
        if position in body.unused:
            continue
        outputs = apply(eqn, body.sites.get(position), [read(v) for v in eqn.invars])
        env.update(zip(eqn.outvars, outputs, strict=True))
    return [read(v) for v in body.jaxpr.outvars]


# Finding markers.


@dataclasses.dataclass(frozen=True)
class _Scope:
    """What surrounds a body."""

    loops: tuple[int, ...] = ()
    obstacle: str | None = None  # A construct under which markers cannot work.
    unchecked_axes: frozenset[Any] = frozenset()  # Of shard_map(check_vma=False).
    mesh_axes: frozenset[Any] = frozenset()

    def enter(self, eqn: Any) -> "_Scope":
        name, params = eqn.primitive.name, eqn.params
        if name not in _RULES:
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
    sites: dict[int, Marker | list[Body]] = {}
    for position, eqn in enumerate(jaxpr.eqns):
        here = scope
        if position in in_mapped_cond:
            here = dataclasses.replace(scope, obstacle=_MAPPED_COND)
        if eqn.primitive is marker_p:
            markers.append(_marker(eqn, len(markers), here))
            sites[position] = markers[-1]
            continue
        bodies = [_parse(sub, markers, here.enter(eqn)) for sub in _jaxprs(eqn.params)]
        if any(body.span for body in bodies):
            sites[position] = bodies
    consts = getattr(closed, "consts", ())
    return Body(jaxpr, consts, sites, range(start, len(markers)))


def _jaxprs(value: Any) -> list[Any]:
    """Every jaxpr in an equation's parameters."""
    if isinstance(value, core.Jaxpr | core.ClosedJaxpr):
        return [value]
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, tuple | list):
        return [jaxpr for item in value for jaxpr in _jaxprs(item)]
    return []


def _mapped_cond_positions(jaxpr: Any) -> set[int]:
    """The equations that were a branch of a `cond` until `vmap` flattened it.

    Such a branch starts at ``select_n(taken, stop_gradient(x), x)`` and ends at a
    ``select_n`` on the integer index of the branch.
    """
    stopped: dict[int, int] = {}
    inside: set[int] = set()
    pending: set[int] = set()
    positions: set[int] = set()
    for position, eqn in enumerate(jaxpr.eqns):
        name = eqn.primitive.name
        operands = [id(v) for v in eqn.invars]
        if name == "stop_gradient":
            stopped[id(eqn.outvars[0])] = operands[0]
        selects = name == "select_n"
        if selects and eqn.invars[0].aval.dtype != bool:
            if not inside.isdisjoint(operands):
                positions |= pending
            continue
        starts = selects and stopped.get(operands[1], operands[1]) == operands[-1]
        if starts or not inside.isdisjoint(operands):
            inside.update(map(id, eqn.outvars))
            pending.add(position)
    return positions


def _marker(eqn: Any, index: int, scope: _Scope) -> Marker:
    tag, aval = eqn.params["tag"], eqn.outvars[0].aval
    source, parts = source_line(eqn), len(eqn.outvars)
    marker = Marker(index, tag, source, scope.loops, aval.shape, aval.dtype, parts)

    if scope.obstacle:
        raise ValueError(f"The {marker} cannot be tracked inside {scope.obstacle}.")
    if tag.differentiated:
        raise ValueError(
            f"The {marker} is differentiated inside the loss (by `jax.grad`, `jvp` or "
            "`vjp`), and its derivative would be an untracked mini-batch mean. "
            "Compute the marker outside the differentiated function."
        )
    unpooled = scope.unchecked_axes - set(tag.axis_names)
    for operand in eqn.invars if scope.mesh_axes else ():
        unpooled |= scope.mesh_axes & operand.aval.manual_axis_type.varying
    if unpooled:
        raise ValueError(
            f"The {marker} is inside `shard_map`, and may differ from shard to shard. "
            f"Pool it with axis_name={tuple(sorted(unpooled, key=str))}."
        )
    return marker


# Replacing markers.


def _prune(body: Body, outputs: Sequence[Any]) -> Body:
    """Leaves out the equations that feed neither a marker nor one of ``outputs``."""
    needed, unused = set(map(id, outputs)), set()
    for position, eqn in reversed(list(enumerate(body.jaxpr.eqns))):
        refs = [v for v in eqn.invars if isinstance(v.aval, jax.ref.AbstractRef)]
        written = map(id, [*eqn.outvars, *refs])
        if position in body.sites or not needed.isdisjoint(written):
            needed.update(map(id, eqn.invars))
        else:
            unused.add(position)
    sites = body.sites | {
        position: [_prune(inner, inner.jaxpr.outvars) for inner in site]
        for position, site in body.sites.items()
        if isinstance(site, list)
    }
    return dataclasses.replace(body, sites=sites, unused=frozenset(unused))


def _run_all(
    body: Body, handler: Handler, given: Sequence[Any], blanks: Sequence[Any], args: Any
) -> tuple[list[Any], list[Any]]:
    slots = dict(enumerate(zip(given, blanks, strict=True)))
    outputs, results = _run(handler, body, jax.tree.leaves(args), slots)
    return outputs, [results[index] for index in slots]


def _run(
    handler: Handler, body: Body, args: Sequence[Any], slots: _Trees
) -> tuple[list[Any], _Trees]:
    results: _Trees = {}

    def apply(eqn: Any, site: Marker | list[Body] | None, operands: list[Any]) -> Any:
        info = eqn.source_info
        stack = source_info_util.current_name_stack() + info.name_stack
        with (
            source_info_util.user_context(info.traceback, name_stack=stack),
            eqn.ctx.manager,
        ):
            if site is None:
                params = eqn.primitive.get_bind_params(eqn.params)
                outputs = eqn.primitive.bind(*operands, **params)
                return outputs if eqn.primitive.multiple_results else [outputs]
            if isinstance(site, Marker):
                seen = unpack([jnp.asarray(x) for x in operands], site.tag)
                outputs, results[site.index] = handler(
                    site, slots[site.index][0], *seen
                )
                return outputs
            calls = [functools.partial(_run, handler, inner) for inner in site]
            within = {index: slots[index] for inner in site for index in inner.span}
            outputs, found = _RULES[eqn.primitive.name](eqn, calls, operands, within)
            results.update(found)
            return outputs

    return walk(body, args, lambda value: value, apply), results


_Call = Callable[[Sequence[Any], _Trees], tuple[list[Any], _Trees]]


def _jit(eqn: Any, calls: Sequence[_Call], operands: list[Any], slots: _Trees) -> Any:
    ins, outs = (
        [s if isinstance(s, jax.sharding.Sharding) else None for s in eqn.params[key]]
        for key in ("in_shardings", "out_shardings")
    )
    if all(sharding is None for sharding in ins + outs):
        return calls[0](operands, slots)
    call = jax.jit(calls[0], in_shardings=(ins, None), out_shardings=(outs, None))
    return call(operands, slots)


def _checkpoint(
    eqn: Any, calls: Sequence[_Call], operands: list[Any], slots: _Trees
) -> Any:
    prevent_cse = any(jax.tree.leaves(eqn.params["prevent_cse"]))
    policy = eqn.params["policy"]
    call = jax.checkpoint(calls[0], prevent_cse=prevent_cse, policy=policy)
    return call(operands, slots)


def _scan(eqn: Any, calls: Sequence[_Call], operands: list[Any], slots: _Trees) -> Any:
    num_consts, num_carry = scan_layout(eqn)
    consts, rest = operands[:num_consts], operands[num_consts:]

    def step(carry: list[Any], inputs: tuple[list[Any], _Trees]) -> Any:
        outputs, results = calls[0]([*consts, *carry, *inputs[0]], inputs[1])
        return outputs[:num_carry], (outputs[num_carry:], results)

    options = {key: eqn.params[key] for key in ("length", "reverse", "unroll")}
    carry, (stacked, results) = lax.scan(
        step, rest[:num_carry], (rest[num_carry:], slots), **options
    )
    return [*carry, *stacked], results


def _cond(eqn: Any, calls: Sequence[_Call], operands: list[Any], slots: _Trees) -> Any:
    def branch(call: _Call) -> tuple[list[Any], _Trees]:
        outputs, results = call(operands[1:], slots)
        return outputs, {index: blank for index, (_, blank) in slots.items()} | results

    return lax.switch(operands[0], [functools.partial(branch, c) for c in calls])


def _shard_map(
    eqn: Any, calls: Sequence[_Call], operands: list[Any], slots: _Trees
) -> Any:
    params = eqn.params
    call = jax.shard_map(
        calls[0],
        mesh=params["mesh"],
        in_specs=(list(params["in_specs"]), PartitionSpec()),
        out_specs=(list(params["out_specs"]), PartitionSpec()),
        axis_names=params["newly_manual_axes"],
        check_vma=params["check_vma"],
    )
    return call(operands, slots)


_RULES = {
    "jit": _jit,
    "remat2": _checkpoint,
    "scan": _scan,
    "cond": _cond,
    "shard_map": _shard_map,
}
