"""How each value would change if the data had more rows of the same sort.

A mean would not, and a sum grows with the number of rows, n. The loss learns n from
shapes, as in ``len(x) - 1``, so constants that differ between two traces grow too.
"""

import math
import random
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from compjax._jaxpr.graph import Analysis, Graph, Op, Value, firsts
from compjax._jaxpr.primitive import marker_p
from compjax._rows.operations import LINEAR, PRODUCTS, RowAxes, is_peak, is_sum
from compjax._rows.traces import differing, scalar


class Growth(NamedTuple):
    """For large n, a value is ``c * n**degree + shift * log(n)``.

    Each maximum over rows counts as an imaginary multiple of ``log(n)``, of its own. So
    the imaginary parts cancel if it only keeps exponentials from overflowing.

    Attributes:
        zero: Whether it is 0 or not finite, and so has every degree.
        constant: Whether it depends on nothing but n.
        unknown: Where it stopped having that form.
        peaked: Where it did so before a maximum had cancelled.
        inexact: Where it came to have that form only for large n.
        corrected: Where a constant did, as Bessel's correction does.
    """

    degree: complex = 0
    shift: complex = 0
    zero: bool = False
    constant: bool = False
    unknown: Op | None = None
    peaked: Op | None = None
    inexact: Op | None = None
    corrected: Op | None = None

    @property
    def flat(self) -> bool:
        """Whether it does not grow."""
        return not self.degree and not self.shift

    @property
    def on_a_peak(self) -> bool:
        """Whether it depends on a maximum over rows."""
        return bool(self.degree.imag or self.shift.imag or self.peaked)

    @property
    def no_limit(self) -> Op | None:
        """Why dividing it by a power of n would not give its value for any n."""
        return self.unknown or (self.inexact if self.degree else None)


_NEGLIGIBLE = 1e-4  # As a correction to the number of rows: an epsilon.
_CHOICES = frozenset("abs clamp max min reduce_max reduce_min pmax".split())
_TESTS = frozenset("argmax argmin eq ge gt is_finite le lt ne sign".split())
_SHUFFLES = frozenset(
    "concatenate dynamic_slice gather rev slice split unstack".split()
)
_POWERS = {"sqrt": 0.5, "rsqrt": -0.5, "square": 2}


class Growths(Analysis[Growth]):
    """The analysis of the large trace.

    Args:
        axes: Gives a value's row axes.
        twins: The operations of the batch's own trace, by those of the large one.
        rows: The number of rows in each.
        number: Gives equal values one number.
    """

    def __init__(
        self,
        axes: RowAxes,
        twins: dict[Op, Op],
        rows: tuple[int, int],
        number: Callable[[Value], int] = id,
    ) -> None:
        super().__init__()
        self.axes, self.twins, self.rows, self.number = axes, twins, rows, number
        self._caller = next(iter(twins), None)  # To blame for a join.

    def outputs(self, large: Graph, small: Graph) -> list[Growth]:
        """What is known of the function's outputs."""
        flows = self.run(large, [Growth()] * len(large.inputs))
        pairs = zip(flows, large.outputs, small.outputs, strict=True)
        return [self._compared(None, *x) for x in pairs]

    def constant(self, value: Value) -> Growth:
        number = None if value.shape else scalar(value)
        zero = number is not None and not 0 < abs(number) < math.inf
        return Growth(zero=zero, constant=number is not None)

    def operands(self, op: Op) -> list[Growth]:
        flows = super().operands(op)
        if op.scope or op not in self.twins:
            return flows
        pairs = zip(flows, op.inputs, self.twins[op].inputs, strict=True)
        return [self._compared(op, *x) for x in pairs]

    def _compared(self, op: Any, flow: Growth, large: Value, small: Value) -> Growth:
        if (pair := differing(small, large)) is None:
            return flow
        if op and op.name == "reduce_prod":  # Of a shape.
            pair = np.prod(pair[0], dtype=float), np.prod(pair[1], dtype=float)
        (old, new), (few, many) = map(abs, pair), self.rows
        if (op and op.sealed) or jnp.ndim(new) or not 0 < new < math.inf:
            return Growth(unknown=op)
        if math.isclose(new, math.log(many), rel_tol=1e-6):
            return Growth(shift=math.copysign(1, pair[1]), constant=True)
        regular = 0 < old < math.inf
        power = math.log(new / (old if regular else 1)) / math.log(many / few)
        error = abs(power - round(2 * power) / 2) if regular else 1
        if error < max(_rounding(large), _NEGLIGIBLE):
            inexact = op if error > _rounding(large) else None
            return Growth(round(2 * power) / 2, constant=True, inexact=inexact)
        return Growth(round(power), constant=True, inexact=op, corrected=op)

    def call(self, op: Op, operands: list[Growth]) -> list[Growth]:
        outer, self._caller = self._caller, op
        flows = super().call(op, operands)
        self._caller = outer
        return flows

    def join(self, flows: Sequence[Growth]) -> Growth:
        return _largest(self._caller, flows)

    def guarded(self, op: Op, predicate: Growth, flow: Growth) -> Growth:
        return _blamed([flow, predicate], flow.degree, flow.shift)

    def step(self, op: Op, operands: list[Growth]) -> Growth:
        name = op.name
        if op.eqn.primitive is marker_p:
            return _curved(op, operands[:1])
        if not op.scope and is_peak(op, self.axes):
            flow = _curved(op, operands)
            symbol = round(random.Random(self.number(op.outputs[0])).uniform(1, 2), 5)
            return flow._replace(shift=symbol * 1j, constant=False)
        if op.name in _SHUFFLES and any(
            x.degree.imag or x.shift.imag for x in operands
        ):
            return _lost(op, operands)  # Each entry has a maximum of its own.
        summed = not op.scope and is_sum(op, self.axes)
        if name in ("gather", "dynamic_slice"):
            return operands[0]._replace(constant=False)
        if name == "dynamic_update_slice":
            return _largest(op, operands[:2])
        if name.startswith("scatter"):
            added = operands[2]._replace(degree=operands[2].degree + summed)
            return _largest(op, [operands[0], added])._replace(constant=False)
        if op.scope and not all(x.flat for x in operands):
            return _lost(op, operands)
        flow = _through(op, operands)
        if summed:
            flow = _curved(op, [flow]) if flow.shift else flow
            return flow._replace(degree=flow.degree + 1)
        return flow


def _rounding(value: Value) -> float:
    floating = jnp.issubdtype(value.dtype, jnp.floating)
    return max(float(jnp.finfo(value.dtype).eps) if floating else 0, 1e-6)


def _blamed(flows: Sequence[Growth], degree: complex = 0, shift: complex = 0) -> Growth:
    """A value computed from others, with their flaws."""
    flaws = zip(Growth()[4:], *(x[4:] for x in flows), strict=True)
    constant = all(x.constant for x in flows)
    return Growth._make([_tidy(degree), _tidy(shift), False, constant, *firsts(flaws)])


def _curved(op: Op, flows: Sequence[Growth]) -> Growth:
    """A function that is no power. It has no limit unless its arguments have one."""
    return _blamed(flows) if all(x.flat for x in flows) else _lost(op, flows)


def _lost(op: Op | None, flows: Sequence[Growth]) -> Growth:
    flow, peaked = _blamed(flows), any(x.on_a_peak for x in flows)
    return flow._replace(
        unknown=flow.unknown or op, peaked=flow.peaked or (op if peaked else None)
    )


def _largest(op: Op | None, flows: Sequence[Growth]) -> Growth:
    """One of several values, or their sum. Only a constant may be outgrown."""
    terms = [x for x in flows if not x.zero]
    if not terms:
        return flows[0]
    top = max(terms, key=lambda x: x.degree.real)
    flow = _blamed(flows, top.degree, next((x.shift for x in terms if x.shift), 0))
    outgrown = [x for x in terms if x.degree != top.degree]
    shifts = {x.shift for x in terms if not x.constant}
    if len(shifts) > 1 or any(not x.constant or top.degree.imag for x in outgrown):
        return _lost(op, flows)._replace(degree=flow.degree, shift=flow.shift)
    if not outgrown or op is None:
        return flow
    if not flow.constant:
        return flow._replace(inexact=flow.inexact or op)
    least = min((abs(x) for x in map(scalar, op.inputs) if x), default=math.inf)
    if op.name in ("max", "select_n") and least <= 1:  # There is always a row.
        return flow
    corrected = op if least > _NEGLIGIBLE else None
    return flow._replace(
        inexact=flow.inexact or op, corrected=flow.corrected or corrected
    )


def _through(op: Op, flows: list[Growth]) -> Growth:
    name = op.name
    if not flows:
        return Growth(constant=True)
    if all(x.flat for x in flows):
        if name == "select_n" or name in LINEAR:
            zero = all(x.zero for x in flows[name == "select_n" :])
            return _blamed(flows)._replace(zero=zero)
        return _blamed(flows)
    a, b = flows[0], flows[-1]
    if name in ("add", "add_any", "sub", "neg"):
        signs = {"sub": (1, -1), "neg": (-1,)}.get(name, (1, 1))
        shift = sum(sign * x.shift for sign, x in zip(signs, flows, strict=True))
        unshifted = [x._replace(shift=0) for x in flows]
        return _largest(op, unshifted)._replace(shift=_tidy(shift))
    if name == "reduce_sum":
        terms = math.prod(op.inputs[0].shape[i] for i in op.params["axes"])
        return a._replace(shift=terms * a.shift)
    if name == "select_n":
        flow = _largest(op, flows[1:])
        return _blamed([flow, a], flow.degree, flow.shift)
    if name in LINEAR or name in _CHOICES or (name == "reduce_prod" and a.constant):
        return _largest(op, flows)
    if name in _TESTS and (name == "is_finite" or not (a.shift or b.shift)):
        return _blamed([_largest(op, flows)])
    if name == "exp" and not a.degree:
        return _blamed(flows, a.shift)
    if name == "log" and not a.shift:
        return _blamed(flows, 0, a.degree)
    if a.shift or b.shift:
        k = int(name == "div" or bool(a.shift))  # The operand that must be a number.
        factor = scalar(op.inputs[k]) if name in ("mul", "div") else None
        if not factor or not flows[k].flat:
            return _curved(op, flows)
        factor = factor if name == "mul" else 1 / factor
        return _blamed(flows, flows[1 - k].degree, flows[1 - k].shift * factor)
    if name in PRODUCTS or name == "div":
        return _blamed(flows, a.degree + (-b.degree if name == "div" else b.degree))
    power = op.params["y"] if name == "integer_pow" else _POWERS.get(name)
    power = scalar(op.inputs[1]) if name == "pow" and b.flat else power
    return _curved(op, flows) if power is None else _blamed(flows, a.degree * power)


def _tidy(x: complex) -> complex:
    return complex(round(x.real, 8), round(x.imag, 8))
