"""The self-tuning rate: one for the whole loss, from its markers' innovations.

An *innovation* is how far a batch lay from the estimate. Innovations that keep their
sign mean lag, and raise the rate. Noise lowers it. This is gradient descent on the
squared innovation, with respect to the logarithm of the rate: the classical adaptive
step size of an exponential smoother, made free of units.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from compjax._jaxpr.steering import sums
from compjax._markers.kinds import divide, lerp, select, where

ENTRIES = 16
"""How many entries of a marker vote. More would cost time, and tell little more."""

GAIN = 0.5
"""The step size of that descent. At 1, noise alone can throw the rate far too low."""

STRIDE = 0.5
"""The most that one marker changes the rate's logarithm, so that no batch decides."""

RMS_RATE = 0.05
"""The highest rate of `Tuner.rms`, which needs some 20 steps to be a yardstick."""

OUTLIER = 10.0
"""An innovation of over this squared times the RMS counts as this times the RMS.
Otherwise one corrupt row would deafen the tuner to the lag that it leaves behind."""


class Tuner(NamedTuple):
    """The state of the rate. The arrays have a row for each marker.

    Attributes:
        current_rate: The rate for the next step.
        age: The number of updates so far.
        trend: The moving average of the innovations.
        rms: Their moving root mean square.
    """

    current_rate: jax.Array
    age: jax.Array
    trend: jax.Array
    rms: jax.Array


def sample(arrays: Sequence[jax.Array]) -> jax.Array:
    """`ENTRIES` evenly spaced entries of the arrays, then zeros if they run out."""
    ends = np.cumsum([x.size for x in arrays])
    count = min(ENTRIES, ends[-1])
    chosen = (2 * np.arange(count) + 1) * ends[-1] // (2 * count)
    pieces = [
        x.ravel()[own - (end - x.size)].astype(jnp.float32)
        for x, end in zip(arrays, ends, strict=True)
        if (own := chosen[(end - x.size <= chosen) & (chosen < end)]).size
    ]
    return jnp.pad(jnp.concatenate(pieces), (0, ENTRIES - count))


def init(rows: int) -> Tuner:
    """The state before any data."""
    trend, rms = (jnp.zeros((rows, ENTRIES), jnp.float32) for _ in range(2))
    return Tuner(jnp.ones((), jnp.float32), jnp.zeros((), jnp.float32), trend, rms)


@jax.jit
def update(state: Tuner, innovations: jax.Array) -> Tuner:
    """The state after a step. An entry whose innovations are all 0 has no vote.

    The rate is at least 1/k, and is that until there is a vote.
    """
    rate, age = state.current_rate, state.age + 1
    limit, faults = OUTLIER * state.rms, ~jnp.isfinite(innovations)
    wild = (abs(innovations) > OUTLIER * limit) & (limit > 0)
    innovations = where(wild, jnp.sign(innovations) * limit, innovations)
    gain = jnp.maximum(jnp.minimum(rate, RMS_RATE), 1 / age)
    top = jnp.maximum(state.rms, abs(innovations))  # Squares could overflow.
    old, latest = (jnp.square(divide(x, top)) for x in (state.rms, innovations))
    rms = top * jnp.sqrt(lerp(old, latest, gain))

    agreement = divide(innovations, rms) * divide(state.trend, rms)
    agreement, votes, faults = sums(agreement, rms > 0, faults)
    by_marker = jnp.clip(GAIN * divide(agreement, votes), -STRIDE, STRIDE)
    change, voters, faults = sums(by_marker, votes > 0, faults)
    wish = where(voters > 0, rate * jnp.exp(divide(change, voters)), 0)
    new = Tuner(
        current_rate=jnp.clip(wish, 1 / (age + 1), 1),
        age=age,
        trend=lerp(state.trend, innovations, rate),
        rms=rms,
    )
    return select(faults == 0, new, state)


def at_slowest(state: Tuner, condition: Any, age: Any = 0) -> Tuner:
    """On a ``condition``, the state of at least that ``age`` that weighs all alike."""
    age = where(condition, jnp.maximum(state.age, age), state.age)
    slowest = where(condition, 1 / (age + 1), state.current_rate)
    return state._replace(current_rate=slowest, age=age)
