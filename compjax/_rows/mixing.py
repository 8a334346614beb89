"""Finds where a function sums over rows, and where it mixes them in any other way."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from compjax._jaxpr.body import scan_layout
from compjax._jaxpr.graph import Analysis, Op, Value, firsts
from compjax._jaxpr.primitive import PER_BATCH, marker_p
from compjax._rows.operations import along, is_peak, is_position, is_sum
from compjax._rows.traces import concrete


class Fault(NamedTuple):
    """An operation whose result on all the data no average over batches gives."""

    op: Op
    does: str

    def __str__(self) -> str:
        return f"`{self.op.name}` at {self.op} {self.does}"


class Flow(NamedTuple):
    """What is known of one value.

    Attributes:
        fault: The first fault that it depends on.
        doubt: The first that is often harmless in training: a test of all rows, a
            callback, or a pick of some rows, which are as good a sample as all.
        position: A use of the rows' positions that is not yet explained.
        lane: The scan over rows of whose one iteration it holds a part.
        drawn: A random draw, common to all rows, that it depends on.
        reductions: The sums and maxima over rows that it depends on, as a bit mask.
        stride: How many neighbours along its row axis belong to one row.
        split: If a reshape spread its rows over a second axis, the length of that.
    """

    fault: Fault | None = None
    doubt: Fault | None = None
    position: Fault | None = None
    lane: Op | None = None
    drawn: Op | None = None
    reductions: int = 0
    stride: int = 1
    split: int = 0


_POSITION = "uses each row's position in its batch"
_GROUPS = "works on groups of the batch's rows"
_PICKS = frozenset("concatenate gather pad rev slice split squeeze unstack".split())
_COMPARISONS = frozenset({"lt", "le", "gt", "ge"})


class Mixing(Analysis[Flow]):
    """The analysis of a graph whose row axes are known.

    Attributes:
        axes: Gives the axes of a value that count rows.
        rows: The number of rows.
        reductions: The sums and maxima over rows outside markers and `per_batch`,
            each with its bit.
        misplaced: The markers that do not average over all the batch's rows.
        random: The markers whose input is a `Flow.drawn` function of the rows.
        tables: Whether there is a table. Its loss is meant to pair rows.
        sequence: Whether a scan over the rows' whole axis carries a value along.
    """

    def __init__(self, axes: Callable[[Value], tuple[int, ...]], rows: int) -> None:
        super().__init__()
        self.axes, self.rows = axes, rows
        self.reductions: dict[Op, int] = {}
        self.misplaced: list[Fault] = []
        self.random: list[Op] = []
        self.tables = self.sequence = False

    def constant(self, value: Value) -> Flow:
        return Flow()

    def operands(self, op: Op) -> list[Flow]:
        # A constant with rows of its own, as from np.arange, can only count them.
        return [
            Flow(position=Fault(op, _POSITION))
            if not op.scope and self._counts(value)
            else self.read(value)
            for value in op.inputs
        ]

    def _counts(self, value: Value) -> bool:
        if not (axes := self.axes(value)) or (x := concrete(value)) is None:
            return False
        return not (x == x.take([0], axes[0])).all()

    def join(self, flows: Sequence[Flow]) -> Flow:
        if len(flows) == 1:
            return flows[0]
        *blames, masks, strides, splits = zip(Flow(), *flows, strict=True)
        reductions = functools.reduce(operator.or_, masks)
        return Flow._make([*firsts(blames), reductions, max(strides), max(splits)])

    def behind(self, flow: Flow) -> list[Op]:
        """The sums and maxima over rows that a value depends on."""
        return [op for op, bit in self.reductions.items() if flow.reductions & bit]

    def peak(self, flow: Flow) -> Fault | None:
        """The first of those maxima."""
        peaks = (op for op in self.behind(flow) if is_peak(op, self.axes))
        return next((Fault(op, "takes a maximum over rows") for op in peaks), None)

    def step(self, op: Op, operands: list[Flow]) -> Flow:
        flow = self.join(self._explained(op, operands))
        before = [self.axes(v) for v in op.inputs]
        after = max(map(self.axes, op.outputs), key=len, default=())
        if op.eqn.primitive is marker_p:
            return self._marker(op, flow, bool(after))
        if op.name == "random_bits" and not after and not flow.lane:
            return flow._replace(drawn=op)
        if not any(before) and not after and not flow.split:
            return flow._replace(stride=1)
        if op.name == "reshape" and not op.scope:
            return self._reshape(op, flow)

        summed = is_sum(op, self.axes)
        if op.scope != PER_BATCH and (summed or is_peak(op, self.axes)):
            if not op.scope:
                bit = self.reductions.setdefault(op, 1 << len(self.reductions))
                flow = flow._replace(reductions=flow.reductions | bit)
            reduced = [op.inputs[0].shape[i] for i in along(op, 0)]
            if flow.lane or (flow.split and flow.split not in reduced):
                flow = _with_fault(flow, op, _GROUPS)
            return flow._replace(stride=1, split=0)
        if op.scope:
            return flow if after else flow._replace(stride=1, split=0)
        if op.name == "iota":
            counts = op.params["dimension"] in after
            flow = Flow(position=Fault(op, _POSITION) if counts else None)
        lengths = [n for v in op.outputs for n in v.shape if n > 1]
        if len(after) > 1 or any(not n % self.rows**2 for n in lengths):
            return _with_fault(flow, op, "pairs rows with each other")
        if (any(before) and not after) or self._acts_along_rows(op, flow):
            picks = op.name in _PICKS and not flow.split
            if picks or op.outputs[0].dtype == np.bool_:
                return flow._replace(doubt=flow.doubt or Fault(op, "mixes rows"))
            return _with_fault(flow, op, "mixes rows")
        if op.name.endswith("callback"):
            return flow._replace(doubt=flow.doubt or Fault(op, "may mix rows"))
        return flow

    def _explained(self, op: Op, operands: list[Flow]) -> list[Flow]:
        """Positions may pick each row's own entry or key, or mask off the padding."""
        if op.name == "gather" or op.name.startswith("scatter"):
            explained = bool(self.axes(op.inputs[0])) and not self._indexes_rows(op)
        elif op.name in _COMPARISONS:
            bounds = [v for v in op.inputs if not self.axes(v.before())]
            summed = any(x.reductions for x in operands)
            explained = not summed and not all(map(_is_fixed, bounds))
        else:
            explained = op.name == "random_fold_in"
        if not explained:
            return operands
        kept = [op.name not in _COMPARISONS and k != 1 for k in range(len(operands))]
        return [
            x if keep else x._replace(position=None)
            for x, keep in zip(operands, kept, strict=True)
        ]

    def _indexes_rows(self, op: Op) -> bool:
        """Whether a gather or a scatter takes rows from elsewhere than their place."""
        return any(
            axis in self.axes(op.inputs[0]) and not is_position(op.inputs[1], column)
            for column, axis in enumerate(along(op, 0))
        )

    def _acts_along_rows(self, op: Op, flow: Flow) -> bool:
        if op.name == "gather" or op.name.startswith("scatter"):
            return self._indexes_rows(op)
        block = self.rows * flow.stride
        for k, value in enumerate(op.inputs):
            for axis in along(op, k):
                if value.shape[axis] == flow.split and op.name != "concatenate":
                    return True
                if axis not in self.axes(value):
                    continue
                # Whole copies of the rows, such as two views, may be joined and parted.
                strides = op.params.get("strides")
                if op.name == "slice" and (not strides or strides[axis] == 1):
                    cuts = [op.params[f"{x}_indices"][axis] for x in ("start", "limit")]
                elif op.name in ("concatenate", "split"):
                    cuts = [v.shape[axis] for v in op.inputs + op.outputs]
                else:
                    return True
                if any(cut % block for cut in cuts):
                    return True
        return False

    def _reshape(self, op: Op, flow: Flow) -> Flow:
        (old, *_), (new,) = op.inputs, op.outputs
        if len(self.axes(old)) != 1 or len(self.axes(new)) != 1:
            return flow if self.axes(new) else _with_fault(flow, op, "mixes rows")
        (a,), (b,) = self.axes(old), self.axes(new)
        # In the flat array, the distance from one row to the next.
        distance = flow.stride * math.prod(old.shape[a + 1 :])
        inner, length = math.prod(new.shape[b + 1 :]), new.shape[b]
        if flow.split:
            whole = not length % self.rows
            return flow._replace(stride=1, split=0 if whole else flow.split)
        if not distance % inner and not length * inner % (distance * self.rows):
            return flow._replace(stride=distance // inner)
        groups, before, after = self.rows // length, old.shape[:a], old.shape[a + 1 :]
        splits = (*before, groups, length, *after), (*before, length, groups, *after)
        if old.shape[a] == self.rows and groups > 1 and new.shape in splits:
            return flow._replace(split=groups)
        # Under `shard_map` an axis has one device's share of the rows.
        share = math.gcd(old.shape[a], self.rows)
        if share < self.rows and not length % share:
            return flow
        return _with_fault(flow, op, "mixes rows")

    def _marker(self, op: Op, flow: Flow, keeps_rows: bool) -> Flow:
        if op.params["marker"].size is not None:
            self.tables = True
            return Flow(reductions=flow.reductions)
        if flow.drawn:
            self.random.append(op)
        if flow.lane:
            self.misplaced.append(
                Fault(op, f"is inside a scan over rows, at {flow.lane}")
            )
        elif keeps_rows:
            self.misplaced.append(Fault(op, "keeps the batch axis"))
        return flow._replace(stride=1, split=0, drawn=None)

    def call(self, op: Op, operands: list[Flow]) -> list[Flow]:
        if op.name != "scan" or op.scope:
            return super().call(op, operands)
        start, size = scan_layout(op.eqn)
        operands, split = list(operands), 0
        for k in range(start + size, len(operands)):
            value, flow = op.inputs[k], operands[k]
            if 0 in self.axes(value) or value.shape[0] == flow.split:
                operands[k], split = flow._replace(lane=op, split=0), flow.split
        flows = super().call(op, operands)
        carries = any(flow.lane is op for flow in flows[:size])
        self.sequence |= carries and not split
        for k, flow in enumerate(flows):
            if flow.lane is op:
                if carries:
                    flow = _with_fault(flow, op, "carries a value from row to row")
                flows[k] = flow._replace(lane=None, split=split if k >= size else 0)
        return flows


def _is_fixed(value: Value) -> bool:
    """Whether constants alone decide a value."""
    pending, seen = [value], set()
    while pending:
        value = pending.pop()
        if value.op is None and concrete(value) is None:
            return False
        if value.op is not None and value.op not in seen:
            seen.add(value.op)
            pending += value.op.inputs
    return True


def _with_fault(flow: Flow, op: Op, does: str) -> Flow:
    return flow._replace(fault=flow.fault or Fault(op, does))
