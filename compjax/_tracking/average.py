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
from compjax._jaxpr.steering import finished, together
from compjax._markers.kinds import Kind, all_finite, lerp, select, spread, where
from compjax._tracking import rate as tuning
from compjax._tracking import start
from compjax._tracking.counts import Counts
from compjax._tracking.tracker import Rates, Report


@jax.custom_jvp
def with_derivative(value: jax.Array, of: jax.Array) -> jax.Array:
    """``value + (of - stop_gradient(of))``, with nothing to compute."""
    return value


with_derivative.defjvp(lambda primals, tangents: (primals[0], tangents[1]))


class _Weights(NamedTuple):
    """How much a batch counts, for each of the marker's counts.

    Attributes:
        gain: Its share in the estimate.
        adjoint_rate: Its share in the adjoint.
        importance: Its weight in the gradient.
        speed: What turns the estimate's move into an innovation. 0 for no vote.
    """

    gain: jax.Array
    adjoint_rate: jax.Array
    importance: jax.Array
    speed: jax.Array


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

    def _weigh(
        self, marker: Marker[Kind], rates: Rates, seen: Observation[jax.Array]
    ) -> tuple[Counts, jax.Array | None, _Weights]:
        """The new ``counts`` and ``blank``, and the batch's weights."""
        nominal = rates.tuned if rates.fixed is None else rates.fixed
        blank, votes = self.blank, self.counts.age > 0
        if marker.divisor and blank is not None and rates.fixed is None:
            limit, blank = start.rare_divisor(
                blank, seen.statistic[0], seen.weight, self.counts
            )
            nominal, votes = jnp.minimum(nominal, limit), votes & (nominal <= limit)
        counts, rate, gain = self.counts.add(seen.weight, nominal)
        adjoint_rate = nominal if rates.adjoint is None else rates.adjoint
        weights = _Weights(
            gain=gain,
            adjoint_rate=jnp.maximum(adjoint_rate, start.adjoint_floor(counts)),
            importance=counts.importance(seen.weight),
            speed=where(votes, 1 / rate, 0),
        )
        return counts, blank, weights

    def _resume(
        self, marker: Marker[Any], rates: Rates, seen: Observation[jax.Array]
    ) -> tuple[Self, Rates, jax.Array]:
        """The state and the rates of a layer that starts from its running averages."""
        statistic, epsilon = lax.stop_gradient(seen.statistic), marker.kind.epsilon
        resumed = start.resumes(self.counts, statistic, seen.prior, epsilon)
        resumed &= rates.averaging
        counts = self.counts._replace(
            age=where(resumed & (seen.weight > 0), start.ENOUGH, self.counts.age),
            mass=where(resumed, seen.weight, self.counts.mass),
        )
        value = select(resumed, seen.prior, self.value)
        rates = rates._replace(tuned=where(resumed, 0, rates.tuned))
        return self._replace(value=value, counts=counts), rates, resumed

    def _flow(
        self, marker: Marker[Kind], rates: Rates, seen: Parts, value: Parts, w: _Weights
    ) -> tuple[Parts, jax.Array | None]:
        """What the estimate's cotangent flows into, and the term for the old adjoint.

        ``(1 - own) * adjoint + own * cotangent`` must flow into the batch's shares.
        The term's derivative carries the first summand, and the estimate's the second.
        So the step is the plain gradient of a plain function.
        """
        kind, linear = marker.kind, marker.kind.linearize(seen, value)
        shares = tuple(spread(w.importance, x) * x for x in linear)
        if not marker.noisy and rates.adjoint is None:  # An average would lag twice.
            return shares, None
        own = [spread(w.adjoint_rate, x) for x in value]
        if rates.adjoint is None:
            own = kind.feedback(own, lax.stop_gradient(linear), value, w.gain)
        terms = zip(own, self.adjoint, kind.per_unit(value), shares, strict=True)
        memory = [jnp.sum((1 - b) * a * unit * x) for b, a, unit, x in terms]
        return tuple(map(jnp.multiply, own, shares)), sum(memory[1:], memory[0])

    @functools.partial(jax.jit, static_argnames=["marker"])
    def observe(
        self,
        marker: Marker[Kind],
        rates: Rates,
        seen: Observation[jax.Array],
        probe: Parts,
    ) -> tuple[Parts, Parts | None, Report]:
        if isinstance(marker.total, int):  # Not a symbolic size.
            seen = seen._replace(weight=float(marker.total))
        resumed = None
        if seen.prior is not None:
            self, rates, resumed = self._resume(marker, rates, seen)
        counts, blank, weights = self._weigh(marker, rates, seen)
        if resumed is not None:  # So the first outputs are the checkpoint's.
            weights = weights._replace(gain=where(resumed, 0, weights.gain))
        counts, weights = together((counts, weights))
        statistic = together(seen.statistic)
        constant = lax.stop_gradient(statistic)
        value = together(marker.kind.blend(self.value, constant, weights.gain))

        statistic = select(seen.weight > 0, statistic, value)
        shares, memory = self._flow(marker, rates, statistic, value, weights)
        given, lead, stand_in = value, None, None
        if marker.coefficient:  # The batch's own value is unbiased, and does not lag.
            error = constant[0] - self.value[0]
            given = (self.value[0] + spread(weights.importance, error) * error,)
            lead = (value[0] - given[0],)
        if marker.divisor and marker.kind.linear:
            stand_in = (start.stand_in(value[0], counts, rates.averaging),)
        estimate = tuple(map(with_derivative, given, map(jnp.add, probe, shares)))

        moves = zip(value, self.value, marker.kind.per_unit(value), strict=True)
        innovations = [
            (a - b) * unit * spread(weights.speed, a) for a, b, unit in moves
        ]
        finite, too_few, zeros = all_finite(value), None, None
        if marker.nested:
            too_few = start.too_few(counts) & rates.averaging & finite
        if marker.trained:
            zeros = tuple((x == 0) & spread(counts.age > 0, x) for x in value)
        report = Report(
            change=(
                value,
                counts,
                blank,
                None if memory is None else weights.adjoint_rate,
            ),
            accepted=finite,
            failed=~finite,
            innovations=tuning.sample(innovations),
            memory=memory,
            too_few=too_few,
            zeros=zeros,
            lead=lead,
            resumed=resumed,
        )
        return estimate, stand_in, report

    @functools.partial(jax.jit, static_argnames=["marker"])
    def update(
        self, marker: Marker[Kind], report: Report, cotangent: Parts, waiting: Any
    ) -> Self:
        value, counts, blank, adjoint_rate = report.change
        adjoint = self.adjoint
        if adjoint_rate is not None:
            fresh = finished([*map(jnp.divide, cotangent, marker.kind.per_unit(value))])
            moving = report.accepted & ~waiting
            adjoint = tuple(
                where(jnp.isfinite(new) & moving, lerp(old, new, adjoint_rate), old)
                for old, new in zip(adjoint, fresh, strict=True)
            )
        new, old = (value, counts, blank), (self.value, self.counts, self.blank)
        value, counts, blank = select(report.accepted, new, old)
        return type(self)(value, adjoint, counts, blank)

    def read(self, seen: Observation[jax.Array]) -> Parts:
        return self.value
