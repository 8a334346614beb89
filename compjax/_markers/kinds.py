"""The kinds of statistic, and how averages of each kind combine.

A count, or a share of one, may lack the trailing axes of the arrays that it weighs.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from compjax._jaxpr.primitive import Parts

type Reduction = Callable[[jax.Array], jax.Array]


def spread(weight: Any, like: jax.Array) -> Any:
    """``weight`` with the trailing axes that it lacks, at size 1."""
    rank = jnp.ndim(weight)
    return lax.expand_dims(weight, range(rank, like.ndim)) if rank else weight


def where(condition: Any, chosen: Any, other: Any) -> Any:
    """`jnp.where` with no call for XLA to inline, and none at all on a Python bool."""
    if isinstance(condition, bool | np.bool):
        return chosen if condition else other
    dtype = jnp.result_type(chosen, other)
    values = [lax.convert_element_type(x, dtype) for x in (chosen, other)]
    if jnp.ndim(condition):
        return lax.select(*jnp.broadcast_arrays(condition, *values))
    return lax.select(condition, *jnp.broadcast_arrays(*values))


def lerp(old: jax.Array, new: Any, gain: jax.Array | float) -> jax.Array:
    """Returns ``old + gain * (new - old)``, and exactly ``new`` at gain 1."""
    gain = spread(gain, old)
    return where(gain >= 1, new, old + gain * (new - old))


def divide(a: Any, b: jax.Array) -> jax.Array:
    """Returns ``a / b`` for ``b >= 0``, where ``a`` is 0 wherever ``b`` is."""
    return a / where(b > 0, b, 1)


def select[T](condition: Any, chosen: T, other: T) -> T:
    """`where` over two pytrees."""
    return jax.tree.map(lambda a, b: where(spread(condition, a), a, b), chosen, other)


def all_finite(parts: Parts) -> jax.Array:
    """Whether no array has a NaN or an infinity. Those of a shape share a reduction."""
    checks: dict[Any, jax.Array] = {}
    for x in parts:
        finite = lax.is_finite(x)
        checks[x.shape] = checks[x.shape] & finite if x.shape in checks else finite
    return functools.reduce(lax.bitwise_and, map(jnp.all, checks.values()))


class Values(NamedTuple):
    """Reductions over the values that count: a batch's, or those of several shards.

    Attributes:
        keep: ``keep(x, fill)`` replaces the values that do not count.
        average: Their mean, given that the others are 0.
        largest: Their maximum, given that the others are -inf.
        typical: One of them that is no outlier, or None if that is not at hand.
    """

    keep: Callable[[jax.Array, float], jax.Array]
    average: Reduction
    largest: Reduction
    typical: Callable[[jax.Array], jax.Array | None] = lambda _: None

    def mean(self, x: jax.Array) -> jax.Array:
        """The mean of the values that count."""
        return self.average(self.keep(x, 0))


@dataclasses.dataclass(frozen=True)
class Kind:
    """How one sort of statistic is averaged. The methods here suit a plain mean.

    Attributes:
        label: Its name in messages and in checkpoints.
        linear: Whether the statistic of a batch is an unbiased estimate.
        centred: Whether it holds squares about its own mean.
    """

    label: ClassVar[str]
    linear: ClassVar[bool] = False
    centred: ClassVar[bool] = False

    def __str__(self) -> str:
        return self.label

    def reduce(self, x: jax.Array, values: Values) -> Parts:
        """The statistic of ``x``."""
        return (values.mean(x),)

    def pool(self, seen: Parts, shards: Values) -> Parts:
        """The statistic of several shards, from that of each."""
        return self.reduce(seen[0], shards)

    def blend(self, old: Parts, seen: Parts, gain: jax.Array) -> Parts:
        """The statistic of a mixture in which ``seen`` has the share ``gain``."""
        return (lerp(old[0], seen[0], gain),)

    def linearize(self, seen: Parts, estimate: Parts) -> Parts:
        """A batch's additive contribution to the statistic near ``estimate``.

        Its expected derivative is the derivative of the full-data statistic.
        """
        return seen

    def per_unit(self, estimate: Parts) -> tuple[jax.Array | float, ...]:
        """One over the units in which adjoints and innovations are kept."""
        return (1.0,)

    def feedback(
        self, rates: list[Any], shares: Parts, estimate: Parts, gain: jax.Array
    ) -> list[Any]:
        """The weights, at most ``rates``, at which cotangents flow into a batch."""
        return rates

    def errors(self, deviations: jax.Array) -> jax.Array:
        """The values' `linearize`d errors, from how far each is from the first part."""
        return deviations

    def magnitude(self, first: jax.Array) -> jax.Array:
        """The error in the first part that would be an error of 100%."""
        return first

    def present(self, parts: Parts) -> Any:
        """The statistic as the marker returns it."""
        return parts if parts[1:] else parts[0]


@dataclasses.dataclass(frozen=True)
class Mean(Kind):
    """A plain average."""

    label: ClassVar[str] = "mean"
    linear: ClassVar[bool] = True


@dataclasses.dataclass(frozen=True)
class LogMeanExp(Kind):
    """The logarithm of an average of exponentials, never leaving the log domain."""

    label: ClassVar[str] = "logmeanexp"

    def reduce(self, x: jax.Array, values: Values) -> Parts:
        x = values.keep(x, -jnp.inf)
        top = values.largest(lax.stop_gradient(x))
        top = jnp.where(jnp.isfinite(top), top, 0)
        total = values.average(jnp.exp(x - top))
        empty = total == 0
        return (jnp.where(empty, -jnp.inf, top + jnp.log(jnp.where(empty, 1, total))),)

    def blend(self, old: Parts, seen: Parts, gain: jax.Array) -> Parts:
        # Without the shift, a small gain is lost in the rounding of a large estimate.
        top, gain = jnp.maximum(old[0], seen[0]), spread(gain, old[0])
        top = jnp.where(jnp.isfinite(top), top, 0)
        mixed = top + jnp.logaddexp(
            jnp.log1p(-gain) + (old[0] - top), jnp.log(gain) + (seen[0] - top)
        )
        return (jnp.where(gain >= 1, seen[0], jnp.where(gain == 0, old[0], mixed)),)

    def linearize(self, seen: Parts, estimate: Parts) -> Parts:
        return (jnp.exp(seen[0] - estimate[0]),)

    def errors(self, deviations: jax.Array) -> jax.Array:
        return jnp.expm1(deviations)

    def magnitude(self, first: jax.Array) -> jax.Array:
        return jnp.ones_like(first)


@dataclasses.dataclass(frozen=True)
class Moments(Kind):
    """A mean with its centred variance, combined by the law of total variance."""

    epsilon: float
    label: ClassVar[str] = "moments"
    centred: ClassVar[bool] = True

    def __post_init__(self) -> None:
        if isinstance(self.epsilon, jax.core.Tracer) or not self.epsilon >= 0:
            raise ValueError(
                f"epsilon must be a fixed number, 0 or more, but got {self.epsilon}."
            )
        object.__setattr__(self, "epsilon", float(self.epsilon))

    def reduce(self, x: jax.Array, values: Values) -> Parts:
        return self.pool((x,), values)

    def pool(self, seen: Parts, shards: Values) -> Parts:
        # The centre is a constant, which spares the backward pass a reduction. The
        # shift from it to the mean keeps every derivative right.
        centre = shards.typical(lax.stop_gradient(seen[0]))
        if centre is None:
            centre = lax.stop_gradient(mean := shards.mean(seen[0]))
            deviations, shift = shards.keep(seen[0] - centre, 0), mean - centre
        else:
            shift = shards.average(deviations := seen[0] - centre)
            mean = centre + shift
        squares = sum(seen[1:], jnp.square(deviations))
        return mean, shards.average(squares) - jnp.square(shift)

    def blend(self, old: Parts, seen: Parts, gain: jax.Array) -> Parts:
        shift, share = seen[0] - old[0], spread(gain, old[0])
        between = (share * shift) * ((1 - share) * shift)
        return lerp(old[0], seen[0], gain), lerp(old[1], seen[1], gain) + between

    def linearize(self, seen: Parts, estimate: Parts) -> Parts:
        return seen[0], seen[1] + jnp.square(seen[0] - estimate[0])

    def per_unit(self, estimate: Parts) -> Parts:
        square = estimate[1] + self.epsilon
        factor = lax.rsqrt(square if self.epsilon else jnp.where(square, square, 1))
        return factor, factor * factor

    def feedback(
        self, rates: list[Any], shares: Parts, estimate: Parts, gain: jax.Array
    ) -> list[Any]:
        # A batch's squares enter both its variance and that variance's cotangent, so
        # their product is a bias on the kurtosis. It is only wanted where it damps a
        # batch that dominates the estimate. So it gets the batch's share of that.
        size = (shares[1] + self.epsilon) * self.per_unit(estimate)[1]
        share = jnp.minimum(spread(gain, size) * jnp.maximum(size, 1), 1)
        return [rates[0], rates[1] * share]
