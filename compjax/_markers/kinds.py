"""The kinds of statistic, and how averages of each kind combine.

A count, or a share of one, may lack the trailing axes of the arrays that it weighs.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from compjax._jaxpr.primitive import Parts

type Reduction = Callable[[jax.Array], jax.Array]


def spread(weight: Any, like: jax.Array) -> jax.Array:
    """``weight`` with the trailing axes that it lacks, at size 1."""
    rank = jnp.ndim(weight)
    return jnp.expand_dims(weight, range(rank, like.ndim)) if rank else weight


def lerp(old: jax.Array, new: jax.Array, gain: jax.Array | float) -> jax.Array:
    """Returns ``old + gain * (new - old)``, and exactly ``new`` at gain 1."""
    gain = spread(gain, old)
    return jnp.where(gain >= 1, new, old + gain * (new - old))


def divide(a: jax.Array, b: jax.Array) -> jax.Array:
    """Returns ``a / b`` for ``b >= 0``, where ``a`` is 0 wherever ``b`` is."""
    return a / jnp.where(b > 0, b, 1)


def select[T](condition: Any, chosen: T, other: T) -> T:
    """`jnp.where` over two pytrees."""
    return jax.tree.map(
        lambda a, b: jnp.where(spread(condition, a), a, b), chosen, other
    )


def all_finite(tree: Any) -> jax.Array:
    """Whether no array has a NaN or an infinity."""
    checks = (jnp.isfinite(x).all() for x in jax.tree.leaves(tree))
    return functools.reduce(jnp.logical_and, checks)


class Values(NamedTuple):
    """Reductions over the values that count: a batch's, or those of several shards.

    Attributes:
        keep: ``keep(x, fill)`` replaces the values that do not count.
        average: Their mean, given that the others are 0.
        largest: Their maximum, given that the others are -inf.
    """

    keep: Callable[[jax.Array, float], jax.Array]
    average: Reduction
    largest: Reduction

    def mean(self, x: jax.Array) -> jax.Array:
        """The mean of the values that count."""
        return self.average(self.keep(x, 0))


@dataclasses.dataclass(frozen=True)
class Kind:
    """How one sort of statistic is averaged. The methods here suit a plain mean.

    Attributes:
        label: Its name in messages and in checkpoints.
        linear: Whether the statistic of a batch is an unbiased estimate.
    """

    label: ClassVar[str]
    linear: ClassVar[bool] = False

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
        self, shares: Parts, estimate: Parts, gain: jax.Array
    ) -> tuple[Any, ...]:
        """How much of a batch's own part in the adjoint flows back into that batch."""
        return (1.0,) * len(estimate)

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

    def __post_init__(self) -> None:
        if isinstance(self.epsilon, jax.core.Tracer) or not self.epsilon >= 0:
            raise ValueError(
                f"epsilon must be a fixed number, 0 or more, but got {self.epsilon}."
            )
        object.__setattr__(self, "epsilon", float(self.epsilon))

    def reduce(self, x: jax.Array, values: Values) -> Parts:
        return self.pool((x,), values)

    def pool(self, seen: Parts, shards: Values) -> Parts:
        # Centring on a constant spares the backward pass a reduction whose result is
        # 0. The last term, also 0, keeps the higher derivatives right.
        mean = shards.mean(seen[0])
        centre = lax.stop_gradient(mean)
        squares = sum(seen[1:], jnp.square(shards.keep(seen[0] - centre, 0)))
        return mean, shards.average(squares) - jnp.square(mean - centre)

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
        self, shares: Parts, estimate: Parts, gain: jax.Array
    ) -> tuple[Any, ...]:
        # A batch's squares enter both its variance and that variance's cotangent, so
        # their product is a bias on the kurtosis. It is only wanted where it damps a
        # batch that dominates the estimate. So it gets the batch's share of that.
        size = (shares[1] + self.epsilon) * self.per_unit(estimate)[1]
        return 1.0, jnp.minimum(spread(gain, size) * jnp.maximum(size, 1), 1)
