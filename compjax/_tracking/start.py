"""What is done about estimates that rest on too little. No rule here has units."""

from typing import Any

import jax
import jax.numpy as jnp

from compjax._jaxpr.primitive import Parts
from compjax._jaxpr.steering import anywhere, sums
from compjax._markers.kinds import lerp, spread
from compjax._tracking.counts import Counts

ENOUGH = 64
"""The values that an estimate needs before training starts, or else the steps.

A variance of fewer can be nearly 0, and a deep network compounds that layer by layer.
"""

EVENTS = 16
"""How many batches with a rare event a divisor must remember: an error of a sixth."""

PATIENCE = 10_000
"""How many gradients may be withheld as `singular`, before a real fault has to show."""


def too_few(counts: Counts) -> jax.Array:
    """Whether to wait. An entry that has had no value at all is not waited for."""
    few = (counts.age > 0) & (jnp.round(counts.mass * counts.age) < ENOUGH)
    return few.any() & (counts.age.max() < ENOUGH)


def resumes(counts: Counts, seen: Parts, prior: Parts, epsilon: float) -> jax.Array:
    """Whether a layer that has seen nothing is to start from its running averages.

    They would count as `ENOUGH` steps. So in most features the batch must be within
    that many times their variance, and that many times their squared distance from the
    initial 0 and 1. The second fails for those that only a few calls have moved.
    """
    shift, deviation = jnp.square(seen[0] - prior[0]), jnp.sqrt(prior[1])
    travelled = jnp.square(prior[0]) + jnp.square(deviation - 1)
    left = shift + jnp.square(deviation - jnp.sqrt(abs(seen[1])))
    fits = seen[1] + shift < ENOUGH * (prior[1] + epsilon)
    votes = fits & (left < ENOUGH * travelled)
    usable = spread(counts.age == 0, votes) & jnp.isfinite(travelled)
    ayes, faults = sums(votes.ravel(), ~usable.ravel())
    return (2 * ayes > votes.size) & (faults == 0)


def adjoint_floor(counts: Counts) -> jax.Array:
    """The least rate of an adjoint. It fades the start's poor ones as 1/k^2."""
    return 2 / jnp.maximum(counts.age + 1, 2)


def stand_in(mean: jax.Array, counts: Counts, averaging: Any) -> jax.Array:
    """What to divide by: a mean that is still 0 is as if one value had been 1.

    It may be that of a rare event. A division by the epsilon beside it would give a
    gradient that Adam takes tens of thousands of steps to forget.
    """
    values = jnp.maximum(counts.mass * counts.age, 1)
    return jnp.where((mean == 0) & averaging, 1 / spread(values, mean), mean)


def rare_divisor(
    blank: jax.Array, mean: jax.Array, weight: Any, counts: Counts
) -> tuple[jax.Array, jax.Array]:
    """The highest rate of a divisor that is all 0 in the share ``blank`` of batches.

    Above it the estimate would rest on too few of the others, and fade back to 0.
    Also returns that share after a batch with this ``mean``.
    """
    limit = (1 - blank) / jnp.maximum(EVENTS * blank, 1 - blank)
    zero = (mean == 0).all().astype(blank.dtype)
    share = lerp(blank, zero, 1 / (counts.age.max() + 1))
    return limit, jnp.where(jnp.any(weight), share, blank)


def singular(zeros: Parts, cotangent: Parts) -> jax.Array:
    """Whether the loss has no derivative at an estimate of 0, as under a root."""
    pairs = zip(zeros, cotangent, strict=True)
    return anywhere([zero & ~jnp.isfinite(slope) for zero, slope in pairs])
