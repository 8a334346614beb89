"""A jaxpr as a graph with its `jit` calls inlined, and analyses that flow through it.

JAX shares one jaxpr among the calls of a function. Here each call has operations of its
own, so what an analysis finds can be filed under an operation or a value.
"""

import contextlib
import dataclasses
import os
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
from jax.extend import core

from compjax._jaxpr.body import (
    in_place_of,
    inner_jaxprs,
    scan_layout,
    source_line,
    uses_a_ref,
)
from compjax._jaxpr.interpreter import explicit_shardings
from compjax._jaxpr.primitive import PER_BATCH, SCOPE

RESHAPES = frozenset(
    "broadcast_in_dim convert_element_type copy reshape rev slice split squeeze tile "
    "transpose unstack".split()
)
"""Operations that only move entries or cast them. JAX omits them if they do nothing."""

_CALLS = frozenset(
    "cond custom_jvp_call custom_vjp_call jit remat2 scan shard_map while".split()
)
_JAX = os.path.dirname(jax.__file__) + os.sep


@dataclasses.dataclass(eq=False, slots=True)
class Value:
    """An array: an input, a ``constant`` of the trace, or an output of ``op``."""

    aval: Any
    op: Any = None
    constant: Any = None

    @property
    def shape(self) -> tuple[int, ...]:
        return getattr(self.aval, "shape", ())

    @property
    def dtype(self) -> Any:
        return getattr(self.aval, "dtype", None)

    def made_by(self, *names: str) -> bool:
        """Whether it is an output of one of these primitives."""
        return self.op is not None and self.op.name in names

    def before(self, names: Any = RESHAPES) -> "Value":
        """The value from which these primitives alone make this one."""
        while self.made_by(*names):
            self = self.op.inputs[0]
        return self


@dataclasses.dataclass(eq=False, slots=True)
class Op:
    """An equation.

    Attributes:
        scope: `SCOPE` in a marker's own code, `PER_BATCH` in `per_batch`, or None.
        sealed: Whether it is within a call that `seals`.
        source_info: Where the user or a library called it.
    """

    eqn: Any
    name: str
    params: dict[str, Any]
    inputs: list[Value]
    scope: str | None
    sealed: bool
    source_info: Any
    outputs: list[Value] = dataclasses.field(default_factory=list)
    bodies: list["Graph"] = dataclasses.field(default_factory=list)

    @property
    def seals(self) -> bool:
        """Whether it is a call whose body can be read, but not changed.

        JAX's own custom derivatives, as of `softmax`, are those of their bodies.
        """
        if self.name == "custom_jvp_call":
            return _JAX not in (
                self.params["call_jaxpr"].debug_info.func_src_info or ""
            )
        return self.name in ("custom_vjp_call", "while")

    def context(self) -> contextlib.AbstractContextManager[None]:
        """Makes new equations look as if they came from this one's line."""
        return in_place_of(self.eqn, self.source_info)

    def __str__(self) -> str:
        """Its line. For a line of an installed library, also the user's."""
        own = os.path.dirname(os.path.dirname(__file__)) + os.sep
        frames = getattr(self.source_info.traceback, "frames", ())
        users = (
            f"{os.path.basename(f.file_name)}:{f.line_num}"
            for f in frames
            if "-packages" not in f.file_name
            and not f.file_name.startswith((own, os.path.dirname(os.__file__)))
        )
        line = source_line(self)
        user = next(users, line)
        return line if user == line else f"{line} (called from {user})"


class Graph(NamedTuple):
    """A function: its operations are in the order of tracing."""

    inputs: list[Value]
    ops: list[Op]
    outputs: list[Value]

    def every_op(self) -> Iterator[Op]:
        """The operations, with those in their bodies."""
        for op in self.ops:
            yield op
            for body in op.bodies:
                yield from body.every_op()


def flatten(closed: Any, caller: Op | None = None) -> Graph:
    """The graph of a jaxpr."""
    inputs = [Value(v.aval) for v in getattr(closed, "jaxpr", closed).invars]
    if caller is not None and caller.name == "remat2":  # It is handed its constants.
        for value, operand in zip(inputs, caller.inputs, strict=True):
            if not isinstance(operand.constant, jax.core.Tracer):
                value.constant = operand.constant
    ops: list[Op] = []
    return Graph(inputs, ops, _inline(closed, inputs, ops, caller))


def _inline(
    closed: Any, args: Sequence[Value], ops: list[Op], caller: Op | None
) -> list[Value]:
    jaxpr = getattr(closed, "jaxpr", closed)
    env = dict(zip(jaxpr.invars, args, strict=True))
    consts = zip(jaxpr.constvars, getattr(closed, "consts", ()), strict=True)
    env |= {v: Value(v.aval, constant=x) for v, x in consts}

    def read(x: Any) -> Value:
        return Value(x.aval, constant=x.val) if isinstance(x, core.Literal) else env[x]

    for eqn in jaxpr.eqns:
        name, info = eqn.primitive.name, eqn.source_info
        names = {scope.name for scope in info.name_stack.stack}
        scope = next((x for x in (PER_BATCH, SCOPE) if x in names), None)
        sealed = False
        if caller is not None:
            outer, scope = caller.source_info, caller.scope or scope
            sealed = caller.sealed or caller.seals
            if info.traceback and outer.traceback:  # Each starts at its own function.
                info = info.replace(traceback=info.traceback + outer.traceback)
            if caller.name == "jit":
                info = info.replace(name_stack=outer.name_stack + info.name_stack)
        inputs = list(map(read, eqn.invars))
        op = Op(eqn, name, eqn.params, inputs, scope, sealed, info)
        if name == "jit" and not explicit_shardings(eqn):
            op.outputs = _inline(eqn.params["jaxpr"], inputs, ops, op)
        else:
            op.outputs = [Value(v.aval, op) for v in eqn.outvars]
            if name == "while":
                op.bodies = [flatten(eqn.params[f"{k}_jaxpr"], op) for k in _WHILE]
            elif name in _CALLS:
                op.bodies = [flatten(sub, op) for sub in inner_jaxprs(eqn.params)]
            ops.append(op)
        env.update(zip(eqn.outvars, op.outputs, strict=True))
    return list(map(read, jaxpr.outvars))


_WHILE = "cond", "body"


class Analysis[T]:
    """Passes what is known of each value forward, through calls, loops and refs.

    Attributes:
        known: What is known of each value that an operation made.
    """

    def __init__(self) -> None:
        self.known: dict[Value, T] = {}
        self._stored: list[T] = []  # All that was written to any `jax.Ref`, joined.

    def constant(self, value: Value) -> T:
        """What is known of a constant."""
        raise NotImplementedError

    def join(self, flows: Sequence[T]) -> T:
        """What is known of a value that is one of several, or their sum."""
        raise NotImplementedError

    def step(self, op: Op, operands: list[T]) -> T:
        """What is known of the outputs of an operation with no bodies."""
        raise NotImplementedError

    def read(self, value: Value) -> T:
        """What is known of any value that the analysis has reached."""
        return self.known[value] if value.constant is None else self.constant(value)

    def operands(self, op: Op) -> list[T]:
        """What is known of an operation's inputs."""
        return list(map(self.read, op.inputs))

    def run(self, graph: Graph, args: Sequence[T]) -> list[T]:
        """What is known of a graph's outputs."""
        self.known.update(zip(graph.inputs, args, strict=True))
        for op in graph.ops:
            operands = self.operands(op)
            if op.bodies:
                flows = self.call(op, operands)
            elif uses_a_ref(op.eqn):
                self._stored = [self.join(self._stored + operands)]
                flows = self._stored * len(op.outputs)
            else:
                flows = [self.step(op, operands)] * len(op.outputs)
            self.known.update(zip(op.outputs, flows, strict=True))
        return list(map(self.read, graph.outputs))

    def guarded(self, op: Op, predicate: T, flow: T) -> T:
        """What is known of a value that a predicate chose."""
        return self.join([predicate, flow])

    def call(self, op: Op, operands: list[T]) -> list[T]:
        """What is known of the outputs of an operation with bodies."""
        if op.name == "cond":
            branches = zip(*(self.run(b, operands[1:]) for b in op.bodies), strict=True)
            return [self.guarded(op, operands[0], self.join(x)) for x in branches]
        if op.name == "scan":
            return self._loop(op.bodies[0], operands, *scan_layout(op.eqn))
        if op.name == "while":
            first, start = op.params["cond_nconsts"], op.params["body_nconsts"]
            carry = self._loop(op.bodies[1], operands[first:], start, len(op.outputs))
            (predicate,) = self.run(op.bodies[0], operands[:first] + carry)
            return [self.guarded(op, predicate, flow) for flow in carry]
        return self.run(op.bodies[0], operands)

    def _loop(self, body: Graph, operands: list[T], start: int, size: int) -> list[T]:
        operands = list(operands)
        for _ in range(size + 3):  # Enough for a flow to pass through every carry.
            stored, carry = self._stored, operands[start : start + size]
            outputs = self.run(body, operands)
            joined = [self.join(pair) for pair in zip(carry, outputs, strict=False)]
            if (joined, stored) == (carry, self._stored):
                break
            operands[start : start + size] = joined
        return joined + outputs[size:]


def firsts(columns: Iterable[Iterable[Any]]) -> list[Any]:
    """For each field of some flows, the first that is set: the earliest to blame."""
    return [next(filter(None, column), None) for column in columns]


class Numbering:
    """Gives values that are computed in the same way the same number."""

    def __init__(self, graph: Graph) -> None:
        self._numbers: dict[Any, int] = {}
        for op in graph.every_op():
            if not op.bodies and not op.eqn.effects:
                key = op.eqn.primitive, *op.params.items(), *map(self, op.inputs)
                for k, value in enumerate(op.outputs):
                    self._numbers[value] = self._number((key, k))

    def _number(self, key: Any) -> int:
        return self._numbers.setdefault(key, len(self._numbers))

    def __call__(self, value: Value) -> int:
        if value.constant is None:
            return self._number(value)
        if value.shape or isinstance(value.constant, jax.core.Tracer):
            return self._number(id(value.constant))
        return self._number((value.dtype, repr(value.constant)))
