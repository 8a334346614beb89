"""Runs a batch's trace as if it had the whole data set's rows.

A sum over rows is their number times a marker, and a constant that came from a shape
has its value for that number.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from compjax._jaxpr import axes
from compjax._jaxpr.body import bind
from compjax._jaxpr.graph import RESHAPES, Graph, Op, Value
from compjax._jaxpr.interpreter import RULES
from compjax._mark.batch import batch_values, is_own, narrow
from compjax._mark.plan import Plan
from compjax._mark.sums import Sums
from compjax._rows.traces import differing

_ARITHMETIC = RESHAPES | frozenset(
    "abs add eq ge gt le lt max min mul ne neg reduce_sum select_n square sub".split()
)


class Rewrite:
    """One evaluation of a `Plan`.

    A sum stays in float32 while it grows with the rows. As an integer it would lose
    its fraction, and in float16 it would overflow.
    """

    def __init__(self, plan: Plan) -> None:
        self.plan, self.sums = plan, Sums(plan)
        self.reductions = set(plan.reductions)
        # For a value of the large trace, those of the small and of the sized one.
        self.same: dict[Value, tuple[Value, Value]] = {}
        for op, twin in plan.twins.items():
            ops = op, plan.sized_twins[op], twin
            for a, b, c in zip(*(x.inputs + x.outputs for x in ops), strict=True):
                self.same[c] = a, b
        self.growing = {a for c, (a, _) in self.same.items() if plan.degree(c)}

    def outputs(self, args: Sequence[Any]) -> list[Any]:
        """The function's outputs. Without a size, those that grow have the batch's."""
        plan = self.plan
        env: dict[Value, Any] = {}
        found = self._run(plan.small, args, plan.sized, env)
        own = {} if all(plan.defined) else batch_values(plan, self.reductions, env)
        rows = plan.rows if plan.sized is plan.large else plan.size
        results = zip(
            found, plan.small.outputs, plan.outputs, plan.defined, strict=True
        )
        return [
            narrow(plan.rescale(x, growth, rows), value) if defined else own[value]
            for x, value, growth, defined in results
        ]

    def _run(
        self, graph: Graph, args: Sequence[Any], sized: Graph, env: Any = None
    ) -> list[Any]:
        env = {} if env is None else env
        env.update(zip(graph.inputs, args, strict=True))
        markers: dict[Any, Any] = {}

        def read(value: Value, other: Value | None = None) -> Any:
            x = env[value] if value.constant is None else value.constant
            if other is not None and (pair := differing(value, other)):
                return jnp.full_like(x, pair[1])
            return x

        def fetch(large: Value) -> jax.Array:
            return jnp.reshape(read(*self.same[large]), self.plan.shape(large))

        def evaluate(op: Op, twin: Op | None) -> Sequence[Any]:
            if twin is None or twin.scope:
                return self._apply(op, list(map(read, op.inputs)))
            if twin in self.reductions:
                x, aval = self.sums.replace(twin, fetch, markers), op.outputs[0].aval
                return [axes.varying_like(x.reshape(aval.shape), aval)]
            other = self.plan.sized_twins[op]
            operands = list(map(read, op.inputs, other.inputs))
            if (
                op.name in ("reduce_sum", "psum")
                and twin in self.plan.mixing.reductions
            ):
                # No output needs it, but a debug print may.
                return [
                    self._apply(op, operands)[0] * (self.plan.size / self.plan.rows)
                ]
            return self._call(op, other, operands) or self._apply(op, operands)

        for op in graph.ops:
            with op.context():
                outputs = evaluate(op, twin := self.plan.twins.get(op))
                for x, value in zip(outputs, op.outputs, strict=True):
                    wide = twin is None or value in self.growing
                    env[value] = x if wide else narrow(x, value)
        return list(map(read, graph.outputs, sized.outputs))

    def _call(self, op: Op, sized: Op, operands: list[Any]) -> Sequence[Any] | None:
        """Makes a call with its bodies rewritten, if they can be."""
        if not op.bodies or op.seals:
            return None
        if op.name == "custom_jvp_call":
            twins = map(self.plan.twins.get, op.bodies[0].every_op())
            if self.reductions.isdisjoint(twins):
                return None
            return self._run(op.bodies[0], operands, sized.bodies[0])

        def run(body: Graph, sized: Graph, args: Sequence[Any], _: Any) -> Any:
            outputs = self._run(body, args, sized)
            return list(map(narrow, outputs, body.outputs)), {}

        pairs = zip(op.bodies, sized.bodies, strict=True)
        calls = [functools.partial(run, *pair) for pair in pairs]
        operands = list(map(narrow, operands, op.inputs))
        return RULES[op.name](op.eqn, calls, operands, {})[0]

    def _apply(self, op: Op, operands: list[Any]) -> Sequence[Any]:
        """Evaluates an operation whose operands may be wider than it expects."""
        own = all(map(is_own, operands, op.inputs))
        if op.name == "convert_element_type":
            dtype = op.outputs[0].dtype
            overflows = dtype == jnp.float16 and op.inputs[0] in self.growing
            rounds = not own and jnp.issubdtype(dtype, jnp.integer)
            return operands if overflows or rounds else bind(op.eqn, operands)
        if own:
            return bind(op.eqn, operands)
        if op.name == "gather":
            return bind(op.eqn, [operands[0], narrow(operands[1], op.inputs[1])])
        floating = jnp.issubdtype(op.outputs[0].dtype, jnp.floating)
        if op.name in _ARITHMETIC or (floating and op.name in ("div", "sqrt")):
            first = int(op.name == "select_n")
            operands[first:] = [
                lax.convert_element_type(x, float) for x in operands[first:]
            ]
            return bind(op.eqn, operands)
        return bind(op.eqn, list(map(narrow, operands, op.inputs)))
