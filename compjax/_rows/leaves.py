"""Infers which leaves of a batch hold its rows, where no ``in_axes`` says so.

Operations tie axes together: those that they add, contract or pass on. The rows are the
leading axes that are tied to no parameter, and to no later axis of the batch. So keys,
running averages and other networks' weights are left out, whatever their lengths.
"""

import collections
import itertools
import math
from collections.abc import Iterator, Sequence

from compjax._jaxpr.body import scan_layout
from compjax._jaxpr.graph import Analysis, Graph, Op, Value
from compjax._jaxpr.primitive import SCOPE
from compjax._rows.operations import along

type _Axis = tuple[Value, int]
type _Tie = tuple[_Axis, _Axis]


class _Trained(Analysis[bool]):
    """Whether each value depends on the parameters."""

    def constant(self, value: Value) -> bool:
        return False

    def join(self, flows: Sequence[bool]) -> bool:
        return any(flows)

    def step(self, op: Op, operands: list[bool]) -> bool:
        return any(operands)


class Ties:
    """The classes of tied axes in the graph of ``loss_fn(params, batch)``."""

    def __init__(self, graph: Graph, params: int) -> None:
        self._parents: dict[_Axis, _Axis] = {}
        self._params, self._batch = graph.inputs[:params], graph.inputs[params:]
        self._leaves = set(self._batch)
        ops = list(graph.every_op())
        for a, b in itertools.chain.from_iterable(map(_ties, ops)):
            if (a := self._root(a)) != (b := self._root(b)):
                self._parents[b] = a
        self._shapes = collections.Counter(
            self._classes(v, range(len(v.shape))) for op in ops for v in op.outputs
        )
        trained = _Trained()
        trained.run(graph, [k < params for k in range(len(graph.inputs))])
        self._trained = collections.Counter(
            self._root((v, i))
            for v, x in trained.known.items()
            if x
            for i in _without(v)
        )
        self._averaged: set[_Axis] = set()  # By a marker.
        self._indexed: set[_Axis] = set()
        self._fixed: set[_Axis] = set()
        for op, k in [(x, k) for x in ops for k in range(len(x.inputs))]:
            value = op.inputs[k]
            if op.scope == SCOPE and op.name in ("reduce_sum", "dot_general"):
                self._averaged |= self._classes(value, along(op, k))
            elif op.name == "conv_general_dilated":
                self._fixed |= self._classes(value, along(op, k), least=2)
            elif op.name == "random_wrap":
                self._fixed |= self._classes(value, [len(value.shape) - 1])
            elif op.name == "random_bits":  # A matrix of noise ends in features.
                noise = op.outputs[0]
                self._fixed |= self._classes(noise, _without(noise)[1:][-1:], least=2)
            elif not op.scope and value.before() in self._leaves:
                self._indexed |= self._classes(value, _indexed(op, k))

    def _root(self, axis: _Axis) -> _Axis:
        path = []
        while axis in self._parents:
            path.append(axis)
            axis = self._parents[axis]
        self._parents.update(dict.fromkeys(path, axis))
        return axis

    def _classes(
        self, value: Value, axes: Sequence[int], least: int = 0
    ) -> frozenset[_Axis]:
        return frozenset(
            self._root((value, i)) for i in axes if value.shape[i] >= least
        )

    def rows(self, axis: int, averaged: bool = False) -> frozenset[_Axis]:
        """The classes that count rows, if those are on this axis of the batch's leaves.

        With ``averaged``, only those that a marker averages over.
        """
        fixed = set(self._fixed)
        for value in self._params + self._batch:
            first = axis + 1 if value in self._leaves else 0
            fixed |= self._classes(value, range(first, len(value.shape)), least=2)
        leaves = collections.defaultdict(list)
        for value in self._batch:
            x = self._root((value, axis))
            possible = any(value.shape[axis : axis + 1]) and x not in fixed
            if possible and (x in self._averaged or not averaged):
                leaves[x].append(value)

        def evidence(x: _Axis) -> tuple[int, ...]:
            uses = sum(n for classes, n in self._shapes.items() if x in classes)
            return x in self._averaged, self._trained[x], uses

        def also(x: _Axis, first: _Axis) -> bool:
            """Whether a class counts rows too: labels, or a second set of examples."""
            alike = leaves[x][0].shape[axis] == leaves[first][0].shape[axis]
            examples = x in self._trained and any(
                v.shape[axis + 1 :] for v in leaves[x]
            )
            return x in self._averaged or (
                x not in self._indexed and (alike or examples)
            )

        # What meets the rows in one array counts something else, such as classes.
        found: list[_Axis] = []
        for x in sorted(leaves, key=evidence, reverse=True):
            meets = any(x in c and not c.isdisjoint(found) for c in self._shapes)
            if not found or (also(x, found[0]) and not meets):
                found.append(x)
        return frozenset(found)

    def axes(self, rows: frozenset[_Axis], value: Value) -> tuple[int, ...]:
        """The axes of a value that are among the ``rows``."""
        return tuple(
            i for i in range(len(value.shape)) if self._root((value, i)) in rows
        )


def _indexed(op: Op, k: int) -> Sequence[int]:
    """The axes that an operation takes apart, as it would a table or a sequence."""
    if op.name == "scan":
        start, size = scan_layout(op.eqn)
        return [0] if size and k >= start + size else []
    picks = op.name in ("gather", "slice", "dynamic_slice", "split", "unstack")
    return along(op, k) if picks else []


def _paired(a: Value, i: Sequence[int], b: Value, j: Sequence[int]) -> Iterator[_Tie]:
    pairs = zip(i, j, strict=False)
    return (((a, x), (b, y)) for x, y in pairs if a.shape[x] == b.shape[y])


def _without(value: Value, *axes: Sequence[int]) -> list[int]:
    return [i for i in range(len(value.shape)) if all(i not in x for x in axes)]


def _from_the_end(a: Sequence[Value], b: Sequence[Value]) -> Iterator[_Tie]:
    """Ties the last values of two lists, by their last axes."""
    for x, y in zip(a[::-1], b[::-1], strict=False):
        yield from _paired(x, _without(x)[::-1], y, _without(y)[::-1])


def _ties(op: Op) -> Iterator[_Tie]:
    name, params = op.name, op.params
    for body in op.bodies:
        yield from _from_the_end(op.inputs, body.inputs)
        if len(body.outputs) == len(op.outputs):
            yield from _from_the_end(op.outputs, body.outputs)
    if name == "scan":
        start, size = scan_layout(op.eqn)
        yield from _from_the_end(op.inputs[start : start + size], op.outputs[:size])
        scanned = op.inputs[start + size :] + op.outputs[size:]
        yield from (((a, 0), (b, 0)) for a, b in itertools.pairwise(scanned))
    if op.bodies or not op.inputs or not op.outputs:
        return
    x, y, out = op.inputs[0], op.inputs[-1], op.outputs[0]
    every = _without(out)
    if name == "broadcast_in_dim":
        yield from _paired(x, _without(x), out, params["broadcast_dimensions"])
    elif name == "transpose":
        yield from _paired(x, params["permutation"], out, every)
    elif name == "reshape":
        yield from _reshaped(x, out)
    elif name == "dot_general":
        (a, b), (c, d) = params["dimension_numbers"]
        yield from _paired(x, (*a, *c), y, (*b, *d))
        yield from _paired(x, first := (*c, *_without(x, a, c)), out, every)
        yield from _paired(y, _without(y, b, d), out, every[len(first) :])
    elif name == "conv_general_dilated":
        left, right, result = params["dimension_numbers"]
        yield from _paired(x, left[:1], out, result)
        yield from _paired(y, right[:1], out, result[1:])
        yield from _paired(x, left[1:2], y, right[1:])
    elif name == "gather":
        numbers = params["dimension_numbers"]
        lanes, offsets = numbers.operand_batching_dims, numbers.offset_dims
        yield from _paired(y, _without(y), out, _without(out, offsets))
        yield from _paired(x, lanes, y, numbers.start_indices_batching_dims)
        yield from _paired(
            x, _without(x, lanes, numbers.collapsed_slice_dims), out, offsets
        )
    else:
        for a, b in itertools.product(op.inputs, op.outputs):
            if name == "stack":
                yield from _paired(a, _without(a), b, _without(b, [params["axis"]]))
            elif name == "concatenate":
                yield from (((a, i), (b, i)) for i in every)
            elif len(a.shape) == len(b.shape):
                yield from _paired(a, _without(a), b, _without(b))
            elif len(kept := _without(a, along(op, 0))) == len(b.shape):
                yield from _paired(a, kept, b, _without(b))


def _reshaped(old: Value, new: Value) -> Iterator[_Tie]:
    """Ties an axis to its parts, or to the merger that it leads."""
    if old.shape[:1] == new.shape[:1] == (1,):
        yield (old, 0), (new, 0)
    for i, j in itertools.product(_without(old), _without(new)):
        start, other = math.prod(old.shape[:i]), math.prod(new.shape[:j])
        if start <= other < start * old.shape[i] and new.shape[j] > 1:
            yield (old, i), (new, j)
