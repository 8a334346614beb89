"""The three kinds of statistic, and how averages of each kind combine."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import lax

Parts = tuple[jax.Array, ...]
"""A statistic as arrays of one shape: ``(mean,)`` or ``(mean, variance)``."""

Average = Callable[[jax.Array], jax.Array]


def lerp(old: jax.Array, new: jax.Array, gain: jax.Array | float) -> jax.Array:
    """Returns ``old + gain * (new - old)``, and exactly ``new`` at gain 1."""
    return jnp.where(gain >= 1, new, old + gain * (new - old))


def divide(a: jax.Array, b: jax.Array) -> jax.Array:
    """Returns ``a / b`` for ``b >= 0``, where ``a`` is 0 wherever ``b`` is."""
    return a / jnp.where(b > 0, b, 1)


def select(condition: jax.Array, chosen: Any, other: Any) -> Any:
    """`jnp.where` over two pytrees."""
    return jax.tree.map(functools.partial(jnp.where, condition), chosen, other)


def log_average_exp(x: jax.Array, top: jax.Array, average: Average) -> jax.Array:
    """Returns ``log(average(exp(x)))`` given the largest ``x``, which may be -inf."""
    top = jnp.where(jnp.isfinite(top), top, 0)
    total = average(jnp.exp(x - top))
    empty = total == 0
    return jnp.where(empty, -jnp.inf, top + jnp.log(jnp.where(empty, 1, total)))


def variance(
    deviations: Callable[[jax.Array], jax.Array], mean: jax.Array, average: Average
) -> jax.Array:
    """The average of ``deviations(mean) ** 2``.

    Centring on a constant spares the backward pass a reduction whose result is 0. The
    last term, also 0, keeps the higher derivatives right.
    """
    centre = lax.stop_gradient(mean)
    return average(jnp.square(deviations(centre))) - jnp.square(mean - centre)


@dataclasses.dataclass(frozen=True)
class Mean:
    """A plain average, and the interface that the other kinds refine.

    Attributes:
        parts: The number of arrays in the statistic.
        largest_noise: The `distance` past which a batch is no further from an estimate.
    """

    parts: ClassVar[int] = 1
    largest_noise: ClassVar[float] = math.inf

    def __str__(self) -> str:
        return type(self).__name__.lower()

    def blend(self, old: Parts, seen: Parts, gain: jax.Array) -> Parts:
        """The statistic of a mixture in which ``seen`` has the share ``gain``."""
        return (lerp(old[0], seen[0], gain),)

    def pool(self, seen: Parts, average: Average, largest: Average) -> Parts:
        """The statistic of several shards, given reductions across them."""
        return (average(seen[0]),)

    def linearize(self, seen: Parts, estimate: Parts) -> Parts:
        """A batch's additive contribution to the statistic near ``estimate``.

        Its expected derivative is the derivative of the full-data statistic.
        """
        return seen

    def per_unit(self, estimate: Parts) -> tuple[jax.Array | float, ...]:
        """One over the units in which adjoints and innovations are kept."""
        return (1.0,)

    def innovation(self, old: Parts, seen: Parts, new: Parts) -> Parts:
        """How far a batch lay from the estimate, in units. Zero on average."""
        return (seen[0] - old[0],)

    def distance(self, a: Parts, b: Parts, estimate: Parts) -> Parts:
        """How far apart two statistics near ``estimate`` are, in its units."""
        ends = self.linearize(a, estimate), self.linearize(b, estimate)
        parts = zip(*ends, self.per_unit(estimate), strict=True)
        return tuple(jnp.abs(x - y) * factor for x, y, factor in parts)

    def magnitude(self, estimate: Parts) -> jax.Array:
        """The error in the first part that would be an error of 100%."""
        return estimate[0]


@dataclasses.dataclass(frozen=True)
class LogMeanExp(Mean):
    """The logarithm of an average of exponentials, never leaving the log domain."""

    largest_noise: ClassVar[float] = 1.0

    def blend(self, old: Parts, seen: Parts, gain: jax.Array) -> Parts:
        # Without the shift, a small gain is lost in the rounding of a large estimate.
        top = jnp.maximum(old[0], seen[0])
        top = jnp.where(jnp.isfinite(top), top, 0)
        mixed = top + jnp.logaddexp(
            jnp.log1p(-gain) + (old[0] - top), jnp.log(gain) + (seen[0] - top)
        )
        return (jnp.where(gain >= 1, seen[0], jnp.where(gain == 0, old[0], mixed)),)

    def pool(self, seen: Parts, average: Average, largest: Average) -> Parts:
        return (log_average_exp(seen[0], largest(lax.stop_gradient(seen[0])), average),)

    def linearize(self, seen: Parts, estimate: Parts) -> Parts:
        return (jnp.exp(seen[0] - estimate[0]),)

    def innovation(self, old: Parts, seen: Parts, new: Parts) -> Parts:
        return (jnp.exp(seen[0] - new[0]) - self.change_of_units(old, new),)

    def distance(self, a: Parts, b: Parts, estimate: Parts) -> Parts:
        return (jnp.abs(a[0] - b[0]),)

    def magnitude(self, estimate: Parts) -> jax.Array:
        return jnp.ones_like(estimate[0])

    def change_of_units(self, old: Parts, new: Parts) -> jax.Array:
        """``exp(old) / exp(new)``, kept finite when an estimate collapses."""
        return jnp.exp(jnp.minimum(old[0] - new[0], 40))


@dataclasses.dataclass(frozen=True)
class Moments(Mean):
    """A mean with its centred variance, combined by the law of total variance."""

    epsilon: float
    parts: ClassVar[int] = 2

    def __post_init__(self) -> None:
        if isinstance(self.epsilon, jax.core.Tracer) or not self.epsilon >= 0:
            raise ValueError(
                f"epsilon must be a fixed number, 0 or more, but got {self.epsilon}."
            )
        object.__setattr__(self, "epsilon", float(self.epsilon))

    def blend(self, old: Parts, seen: Parts, gain: jax.Array) -> Parts:
        shift = seen[0] - old[0]
        between = (gain * shift) * ((1 - gain) * shift)
        return lerp(old[0], seen[0], gain), lerp(old[1], seen[1], gain) + between

    def pool(self, seen: Parts, average: Average, largest: Average) -> Parts:
        mean = average(seen[0])
        return mean, variance(
            lambda c: seen[0] - c, mean, lambda x: average(seen[1] + x)
        )

    def linearize(self, seen: Parts, estimate: Parts) -> Parts:
        return seen[0], seen[1] + jnp.square(seen[0] - estimate[0])

    def per_unit(self, estimate: Parts) -> tuple[jax.Array | float, ...]:
        square = estimate[1] + self.epsilon
        factor = lax.rsqrt(square if self.epsilon else jnp.where(square, square, 1))
        return factor, factor * factor

    def innovation(self, old: Parts, seen: Parts, new: Parts) -> Parts:
        per_deviation, per_square = self.per_unit(new)
        shift = seen[0] - old[0]
        spread = seen[1] + shift * (seen[0] - new[0])
        return shift * per_deviation, (spread - old[1]) * per_square


def pool_by_count(
    kind: Mean, seen: Parts, weight: jax.Array, add: Average, largest: Average
) -> tuple[Parts, jax.Array]:
    """Combines statistics of ``weight`` values each, given reductions across them."""
    total = add(weight)
    if isinstance(kind, LogMeanExp):  # The 0 of an empty one must not set the shift.
        seen = (jnp.where(weight > 0, seen[0], -jnp.inf),)
    pooled = kind.pool(seen, lambda x: divide(add(weight * x), total), largest)
    return tuple(jnp.where(total > 0, part, 0) for part in pooled), total
