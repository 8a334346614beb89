"""The tracker of an ordinary marker: moving averages of its statistic and cotangent.

The equations are in docs/algorithm.md.
"""

import functools
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import lax

from compjax._jaxpr.marker import Marker
from compjax._jaxpr.primitive import Observation, Parts
from compjax._markers.kinds import Kind, all_finite, lerp, select, spread
from compjax._tracking import rate as tuning
from compjax._tracking import start
from compjax._tracking.counts import Counts
from compjax._tracking.tracker import Rates, Report


@jax.custom_jvp
def with_derivative(value: jax.Array, of: jax.Array) -> jax.Array:
    """``value + (of - stop_gradient(of))``, with nothing to compute."""
    return value


with_derivative.defjvp(lambda primals, tangents: (primals[0], tangents[1]))


class Average(NamedTuple):
    """A `Tracker`.

    Attributes:
        value: The moving average of the statistic.
        adjoint: That of its cotangent, in the units of `Kind.per_unit`.
        counts: How much data they rest on.
        blank: For a mean that the loss divides by, the share of batches where it was 0.
    """

    value: Parts
    adjoint: Parts
    counts: Counts
    blank: jax.Array | None

    @classmethod
    def init(cls, marker: Marker[Kind]) -> Self:
        def zeros(*shapes: tuple[int, ...]) -> Parts:
            return tuple(jnp.zeros(shape, marker.dtype) for shape in shapes)

        counts = Counts(*zeros(*[marker.loops + marker.counts] * 4))
        blank = zeros(marker.loops)[0] if marker.kind.linear else None
        return cls(zeros(*marker.shapes), zeros(*marker.shapes), counts, blank)

    @functools.partial(jax.jit, static_argnames=["marker"])
    def observe(
        self,
        marker: Marker[Kind],
        rates: Rates,
        seen: Observation[jax.Array],
        probe: Parts,
    ) -> tuple[Parts, Parts | None, Report]:
        kind, weight = marker.kind, seen.weight
        nominal = rates.tuned if rates.fixed is None else rates.fixed
        blank, votes, divisor = (
            self.blank,
            jnp.array(True),
            marker.divisor and kind.linear,
        )
        if divisor and blank is not None and rates.fixed is None:
            limit = start.remembering(blank)
            nominal, votes = jnp.minimum(nominal, limit), nominal <= limit
            zero = (seen.statistic[0] == 0).all().astype(blank.dtype)
            share = lerp(blank, zero, 1 / (self.counts.age.max() + 1))
            blank = jnp.where(weight.any(), share, blank)
        counts, rate, gain = self.counts.add(weight, nominal)
        value = kind.blend(self.value, lax.stop_gradient(seen.statistic), gain)

        adjoint_rate = nominal if rates.adjoint is None else rates.adjoint
        adjoint_rate = jnp.maximum(adjoint_rate, start.adjoint_floor(counts))

        importance, units = counts.importance(weight), kind.per_unit(value)
        shares = kind.linearize(select(weight > 0, seen.statistic, value), value)
        own = [spread(adjoint_rate, x) for x in value]
        if rates.adjoint is None:
            feedback = kind.feedback(lax.stop_gradient(shares), value, gain)
            own = [a * b for a, b in zip(own, feedback, strict=True)]
        shares = tuple(spread(importance, x) * x for x in shares)
        given, lead, memory = value, None, None
        if marker.coefficient:  # The batch's own value is unbiased, and does not lag.
            error = lax.stop_gradient(seen.statistic[0]) - self.value[0]
            given = (self.value[0] + spread(importance, error) * error,)
            lead = (value[0] - given[0],)
        if marker.noisy or rates.adjoint is not None:  # Else it would only lag twice.
            # (1 - own) * adjoint + own * cotangent must flow into the batch's shares.
            # The memory's derivative carries the first summand, and the estimate's
            # the second. So the step is the plain gradient of a plain function.
            terms = zip(own, self.adjoint, units, shares, strict=True)
            memory = jnp.stack([jnp.sum((1 - b) * a * u * x) for b, a, u, x in terms])
            shares = tuple(map(jnp.multiply, own, shares))
        estimate = tuple(map(with_derivative, given, map(jnp.add, probe, shares)))

        moves = zip(value, self.value, units, strict=True)
        speed = jnp.where((self.counts.age > 0) & votes, 1 / rate, 0)
        finite = all_finite(value)
        report = Report(
            change=(value, counts, blank, adjoint_rate),
            accepted=finite,
            failed=~finite,
            innovations=tuning.sample(
                [(new - old) * unit * spread(speed, new) for new, old, unit in moves]
            ),
            memory=memory,
            too_few=start.too_few(counts) & rates.averaging & finite,
            zeros=tuple((x == 0) & spread(counts.age > 0, x) for x in value),
            lead=lead,
        )
        stand_in = None
        if divisor:
            stand_in = (start.stand_in(value[0], counts, rates.averaging),)
        return estimate, stand_in, report

    @functools.partial(jax.jit, static_argnames=["marker"])
    def update(
        self, marker: Marker[Kind], report: Report, cotangent: Parts, waiting: Any
    ) -> Self:
        value, counts, blank, adjoint_rate = report.change
        fresh = map(jnp.divide, cotangent, marker.kind.per_unit(value))
        adjoint = tuple(
            jnp.where(jnp.isfinite(new) & ~waiting, lerp(old, new, adjoint_rate), old)
            for old, new in zip(self.adjoint, fresh, strict=True)
        )
        new = type(self)(value, adjoint, counts, blank)
        return select(report.accepted, new, self)

    def read(self, seen: Observation[jax.Array]) -> Parts:
        return self.value
