"""What `mark` learns from its two traces, and what it refuses."""

import functools
import itertools
import math
from typing import Any

from compjax._jaxpr.graph import RESHAPES, Graph, Numbering, Op, Value
from compjax._jaxpr.primitive import SCOPE, marker_p
from compjax._rows import check, traces
from compjax._rows.growth import Growth, Growths
from compjax._rows.mixing import Fault, Flow, Mixing
from compjax._rows.operations import is_sum


class Plan:
    """A loss traced at its batch, and at ``prime`` times as many rows.

    The small trace is the one to run. At one row its axes are ambiguous, so all is
    decided on the large one.

    Attributes:
        axes: Gives the row axes of a value of the large trace.
        twins: The large trace's operations, by those of the small one.
        mixing, growth: Two analyses of the large trace's values.
        flows, outputs: What they say of its outputs.
        number: Gives its equal values one number.
        size: The number of rows of the data set that the loss is to stand for.
        sized: The trace with that many rows, which has the constants to use.
        sized_twins: Its operations, by those of the small one.
    """

    def __init__(self, small: Graph, large: Graph, rows: int, prime: int) -> None:
        self.small, self.large, self.rows, self.prime = small, large, rows, prime
        self.axes = functools.partial(traces.axes_of, prime)
        for op in large.every_op():
            if op.eqn.primitive is marker_p and not op.scope:
                self._leave_to_marker(op)
        self.mixing = Mixing(self.axes, prime * rows)
        self.flows = self.mixing.run(large, [Flow()] * len(large.inputs))
        if self.mixing.misplaced:
            raise ValueError(check.misplaced(self.mixing.misplaced[0]))
        if fault := self._fault(self.flows[0]):
            raise ValueError(check.mixes(fault))
        self._check_reductions()

        self.twins, self.number = _align(small, large), Numbering(large)
        back = {b: a for a, b in self.twins.items()}
        self.growth = Growths(self.axes, back, (rows, prime * rows), self.number)
        self.outputs = self.growth.outputs(large, small)
        self.size, self.sized, self.sized_twins = prime * rows, large, self.twins
        if self.outputs[0].on_a_peak and (peak := self.mixing.peak(self.flows[0])):
            raise ValueError(check.mixes(peak))

    def _leave_to_marker(self, op: Op) -> None:
        """Makes the sums that a `track` was given part of that marker's own code."""
        for value in op.inputs:
            source = value.op
            if source is None or source.scope or source.bodies:
                continue
            if is_sum(source, self.axes):
                source.scope = SCOPE
            elif not self.axes(value) and _averages(source):
                source.scope = SCOPE
                self._leave_to_marker(source)

    def _fault(self, flow: Flow) -> Fault | None:
        return None if self.mixing.tables else flow.fault or flow.doubt or flow.position

    def _check_reductions(self) -> None:
        for op in self.mixing.behind(self.flows[0]):
            if op.sealed:
                raise ValueError(
                    f"The `{op.name}` over rows at {op} is inside a `while_loop` or a "
                    "function with a custom derivative, where no estimate can replace "
                    f"it. Compute it outside and pass it in. {check.PER_BATCH_REMEDY}"
                )

    def is_defined(self, flow: Flow, growth: Growth) -> bool:
        """Whether markers give a value of the large trace, for the whole data."""
        if self._fault(flow) or growth.on_a_peak:
            return False
        if flow.reductions & self._sealed:
            return False
        tested = growth.inexact and growth.inexact.name in ("ge", "gt", "le", "lt")
        # A loss with no limit has a size. Others get the same markers either way.
        return bool(self.outputs[0].no_limit) or not (growth.no_limit or tested)

    @functools.cached_property
    def _sealed(self) -> int:
        return sum(bit for op, bit in self.mixing.reductions.items() if op.sealed)

    @functools.cached_property
    def defined(self) -> list[bool]:
        """Which outputs are for the whole data. The rest of ``aux`` is the batch's."""
        return [True, *map(self.is_defined, self.flows[1:], self.outputs[1:])]

    @functools.cached_property
    def reductions(self) -> list[Op]:
        """The large trace's operations that become markers."""
        flow = self.mixing.join(list(itertools.compress(self.flows, self.defined)))
        return [
            op for op in self.mixing.behind(flow) if len(self.axes(op.inputs[0])) < 2
        ]

    @property
    def needs_size(self) -> bool:
        """Whether an output depends on the number of rows at all."""
        return any(x.unknown or x.inexact or not x.flat for x in self.outputs)

    def resize(self, sized: Graph, size: int) -> None:
        """Makes the loss stand for a data set of a known size."""
        self.size, self.sized = size, sized
        self.sized_twins = _align(self.small, sized)

    def require_a_limit(self) -> None:
        """Raises unless the loss has a limit, once divided by a power of the size."""
        if blamed := self.outputs[0].no_limit:
            raise ValueError(
                f"At {blamed} the loss depends on how many rows the data set has: a "
                "sum over rows meets something that does not grow with it. Pass that "
                "number as compjax.mark(loss_fn, size=...), or use means. "
                f"{check.PER_BATCH_REMEDY}"
            )

    def rescale(self, x: Any, growth: Growth, rows: int) -> Any:
        """A value for ``size`` rows, as it would be for another number."""
        ratio = rows / self.size
        if growth.degree and ratio != 1:
            x = x * ratio**growth.degree.real
        if growth.shift and ratio != 1:
            x = x + growth.shift.real * math.log(ratio)
        return x

    def degree(self, value: Value) -> float:
        """The power of the size with which a value of the large trace grows."""
        return self.growth.known.get(value, Growth()).degree.real

    def shape(self, value: Value) -> tuple[int, ...]:
        """The shape that a value of the large trace has with the batch's rows."""
        axes = self.axes(value)
        return tuple(n // self.prime ** (i in axes) for i, n in enumerate(value.shape))

    def count(self, value: Value, axes: tuple[int, ...]) -> int:
        """How many entries the batch has along some axes of such a value."""
        return math.prod(self.shape(value)[i] for i in axes)


def _averages(op: Op) -> bool:
    """Whether it is what turns a sum and its count into the arguments of `track`."""
    if op.name in ("gt", "max", "mul"):
        return any(traces.scalar(v) is not None for v in op.inputs)
    return op.name in RESHAPES or op.name in ("div", "select_n", "stop_gradient")


def _align(small: Graph, large: Graph) -> dict[Op, Op]:
    try:
        return traces.align(small, large)
    except traces.Mismatch as error:
        raise ValueError(
            f"The loss takes other steps with more rows, first at {error}, so mark "
            "cannot tell what it does with them. Replace a Python loop over rows by "
            "jax.vmap, and a branch on their number by one path. "
            f"{check.PER_BATCH_REMEDY}"
        ) from None
