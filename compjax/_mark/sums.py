"""Chooses the marker for each reduction over rows.

Any sum is right as a count times a `mean`. The other kinds are steadier where they fit.
"""

import collections
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from compjax._jaxpr.axes import varying
from compjax._jaxpr.body import bind
from compjax._jaxpr.graph import RESHAPES, Op, Value
from compjax._jaxpr.marker import Marker
from compjax._mark.plan import Plan
from compjax._markers.covariance import covariance
from compjax._markers.functions import logmeanexp, mean, track
from compjax._markers.kinds import Moments
from compjax._markers.reduction import reduce, widen
from compjax._rows.operations import along, is_peak
from compjax._rows.traces import scalar

type Fetch = Callable[[Value], jax.Array]
"""Gives the batch's array for a value of the large trace."""

_CASTS = ["convert_element_type"]
_EPSILON = 1e-5  # That of `moments`, where the loss shows none.


class _Summand(NamedTuple):
    """``where(mask, f(x - centre), 0)``, where ``f`` is the primitive ``function``."""

    x: Value
    mask: Value | None
    function: str | None
    centre: Value | None


class Sums:
    """The markers of a `Plan`. Reductions of the same values share one."""

    def __init__(self, plan: Plan) -> None:
        self.plan, self.number = plan, plan.number
        self.users = collections.defaultdict(list)
        for op in plan.large.every_op():
            for value in op.inputs:
                self.users[value].append(op)
        self.found: dict[Any, dict[str | None, Op]] = collections.defaultdict(dict)
        for op in plan.reductions:
            if op.name in ("reduce_sum", "psum", "reduce_max", "pmax"):
                summand = self._summand(op)
                self.found[self._key(op, summand)][summand.function] = op

    def _summand(self, op: Op) -> _Summand:
        x, mask, centre = op.inputs[0], None, None
        fill = -jnp.inf if is_peak(op, self.plan.axes) else 0
        if (inner := x.before(_CASTS)).made_by("select_n"):
            test, *cases = inner.op.inputs
            if test.dtype == bool and scalar(cases[0]) == fill:
                mask, x = test, cases[1]
        if fill:
            return _Summand(x, mask, "max", None)
        inner = x.before(_CASTS).op
        if inner is None or not jnp.issubdtype(x.dtype, jnp.floating):
            return _Summand(x, mask, None, None)
        operands = {self.number(v) for v in inner.inputs}
        squares = inner.name == "square" or (inner.name, len(operands)) == ("mul", 1)
        if squares or (inner.name == "integer_pow" and inner.params["y"] == 2):
            function = "square"
        elif inner.name == "exp":
            function = "exp"
        else:
            return _Summand(x, mask, None, None)
        x, centre = self._centred(inner.inputs[0], tuple(along(op, 0)))
        return _Summand(x, mask, function, centre)

    def _centred(
        self, value: Value, axes: tuple[int, ...]
    ) -> tuple[Value, Value | None]:
        """``value`` as ``x - centre``, where that is constant along the axes."""
        if (inner := value.before(_CASTS)).made_by("sub"):
            x, centre = inner.op.inputs
            lengths = [centre.shape[i] for i in axes if centre.shape]
            if x.shape == value.shape and set(lengths) <= {1}:
                return x, centre
        return value, None

    def _key(self, op: Op, summand: _Summand) -> Any:
        x, mask = summand.x, summand.mask
        while x.made_by(*_CASTS) and jnp.issubdtype(x.op.inputs[0].dtype, jnp.floating):
            if not jnp.issubdtype(x.dtype, jnp.floating):
                break
            x = x.op.inputs[0]
        return self.number(x), tuple(along(op, 0)), mask and self.number(mask)

    def replace(self, op: Op, fetch: Fetch, markers: dict[Any, Any]) -> jax.Array:
        """The reduction on the whole data. ``markers`` has those of its body so far."""
        plan, axes = self.plan, tuple(along(op, 0))
        many = plan.size / plan.rows
        if op.name == "scatter-add":
            start, indices, updates = map(fetch, op.inputs)
            (added,) = bind(op.eqn, [jnp.zeros_like(start), indices, updates])
            return start + many * self._tracked(op, added, plan.rows)
        count = plan.count(op.inputs[0], axes)
        if op.name == "dot_general":
            return many * self._product(op, fetch, count)

        def once(key: Any, marker: Callable[[], Any]) -> Any:
            return markers[key] if key in markers else markers.setdefault(key, marker())

        def average(value: Value) -> jax.Array:
            """In units that the size does not change, as it differs among batches."""
            x, unit = widen(fetch(value)), plan.size ** plan.degree(value)
            x = x if unit == 1 else x / unit
            key = self.number(value), axes
            found = once(key, lambda: mean(x, axes, axis_name=varying(x)))
            return found if unit == 1 else found * unit

        summand = self._summand(op)
        key = self._key(op, summand)
        family, function = self.found[key].keys(), summand.function
        spread = function in (None, "square") and {None, "square"} <= family
        logarithmic = function in ("max", "exp") and "max" in family
        if not (function == "max" or spread or logarithmic) or (
            function != "max" and plan.degree(summand.x)
        ):
            return many * count * average(op.inputs[0])

        x, mask = widen(fetch(summand.x)), summand.mask and fetch(summand.mask)
        centre: Any = None
        if summand.centre is not None:
            centre = fetch(summand.centre)
            centre = centre.squeeze(axes) if centre.ndim else centre
        if spread:
            square = self.found[key]["square"]
            first, variance = once(
                (key, 2), lambda: self._moments(square, x, axes, mask)
            )
            gap = first if centre is None else first - centre
            found = variance + jnp.square(gap) if function else first
        else:
            options: Any = {"where": mask, "axis_name": varying(x)}
            found = once((key, 0), lambda: logmeanexp(x, axes, **options))
            if function == "max":  # The plan has shown that any centre will do.
                return lax.stop_gradient(found)
            found = jnp.exp(found if centre is None else found - centre)
        return many * count * (found * average(summand.mask) if summand.mask else found)

    def _moments(self, op: Op, x: jax.Array, axes: tuple[int, ...], mask: Any) -> Any:
        epsilon = self._epsilon(op.outputs[0])
        kind = Moments(epsilon or _EPSILON)
        marker = Marker(kind, axis_names=varying(x), smooth=bool(epsilon))
        return reduce(marker, x, axes, mask)[0]

    def _epsilon(self, squares: Value) -> float | None:
        """What is added to a variance before every root that is taken of it."""
        pending, found = [squares], None
        seen: set[Op] = set()
        while pending:
            for op in set(self.users[pending.pop()]) - seen:
                seen.add(op)
                numbers = [scalar(v) for v in op.inputs]
                if op.name == "add" and (number := max(x or 0 for x in numbers)) > 0:
                    found = max(found or 0, number)
                elif op.name in RESHAPES or op.name in _BEFORE_A_ROOT:
                    pending += op.outputs
                else:
                    return None
        return found

    def _product(self, op: Op, fetch: Fetch, count: int) -> jax.Array:
        """A matrix product over the batch's rows, at its average over all batches."""
        (contracted, _), (lanes, _) = numbers = op.params["dimension_numbers"]
        sides = [self._side(v, along(op, k)[0], fetch) for k, v in enumerate(op.inputs)]
        if len(contracted) == 1 and not lanes and sides[0] and sides[1]:
            (x, a), (y, b) = sides[0], sides[1]
            same = len({self.number(v.before(_LAYOUT)) for v in op.inputs}) == 1
            found = covariance(x, None if same else y, axis_name=varying(x))
            gaps = jnp.tensordot(found.mean_x - a, found.mean_y - b, 0)
            return count * (found.matrix + gaps)
        x, y = map(fetch, op.inputs)
        precision = op.params["precision"]
        wide = jnp.result_type(widen(x).dtype, widen(y).dtype)
        total = lax.dot_general(x, y, numbers, precision, wide)
        return self._tracked(op, total, count)

    def _side(self, value: Value, axis: int, fetch: Fetch) -> Any:
        """A centred matrix or vector as its rows and its centre, if it is one."""
        while value.made_by(*_LAYOUT):
            axis = value.op.params.get("permutation", range(len(value.shape)))[axis]
            value = value.op.inputs[0]
        x, centre = self._centred(value, (axis,))
        real = jnp.issubdtype(value.dtype, jnp.floating)
        if centre is None or len(x.shape) > 2 or not real or self.plan.degree(x):
            return None
        offset = fetch(centre)
        offset = offset.squeeze(axis) if offset.ndim else offset
        return jnp.moveaxis(fetch(x), axis, 0), offset

    def _tracked(self, op: Op, total: jax.Array, count: int) -> jax.Array:
        unit = count * self.plan.size ** (self.plan.degree(op.outputs[0]) - 1)
        x = widen(total) / unit
        if not jnp.iscomplexobj(x):
            return unit * track(x, count, axis_name=varying(x))
        parts = track(jnp.stack([x.real, x.imag]), count, axis_name=varying(x))
        return unit * lax.complex(*parts)


_LAYOUT = "convert_element_type", "transpose"
_BEFORE_A_ROOT = frozenset("add div max mul select_n stop_gradient sub".split())
