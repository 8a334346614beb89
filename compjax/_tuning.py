"""The self-tuning rate. The equations are in docs/algorithm.md.

At every step, `follow` raises a rate whose estimate lags and lowers it otherwise. That
alone would also chase the data when it comes in order. So now and then a review
`measure`s how far the parameters have moved the statistic, and `limit`s the rate.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp

from compjax._memory import Layout, Observation, Tracker, Tuner, for_parts, join, pack
from compjax._statistics import LogMeanExp, Mean, Moments, Parts, divide, lerp, select

ENOUGH_VALUES = 64
"""The number of values whose statistic is good enough to train with at first."""

PERIOD = 16
"""The mean number of steps from one review to the next."""

_FEW_VALUES = 32
_LARGE_BATCH = 256
_OUTLIER = 100.0


def rate(tuner: Tuner, total: jax.Array) -> jax.Array:
    """The rate of a marker over ``total`` values."""
    return jnp.where(tuner.rate > 0, tuner.rate, jnp.minimum(1, total / ENOUGH_VALUES))


def follow(
    kind: Mean,
    old: Tracker,
    before: Parts,
    after: Parts,
    seen: Observation,
    total: jax.Array,
    mass: jax.Array,
) -> Tuner:
    """Raises a rate whose innovations keep their sign, and lowers it otherwise.

    Entries that this batch had no values for stand still.

    Args:
        kind: The kind of statistic.
        old: The state before the step.
        before: The estimate before the step.
        after: The new estimate.
        seen: This batch's statistic.
        total: The number of values behind each entry, selected or not.
        mass: The new moving count.
    """
    tuner = old.tuner._replace(rate=rate(old.tuner, total))
    earlier = old.counts.presence * old.counts.age
    if isinstance(kind, LogMeanExp):
        # A few heavy-tailed values move the estimate, and so the units, by a lot.
        factor = kind.change_of_units(before, after)
        factor = jnp.minimum(factor, _OUTLIER / tuner.rms)
        factor = jnp.where(total < _FEW_VALUES, factor, 1)
        tuner = tuner._replace(trend=tuner.trend * factor, rms=tuner.rms * factor)
    weight = divide(seen.selected(total) * old.counts.presence, mass)
    earlier, weight = for_parts(earlier, kind), for_parts(weight, kind)
    live = (weight > 0) & (earlier > 0)
    gain = jnp.maximum(tuner.rate, 1 / (earlier + 1))
    rms_gain = jnp.maximum(jnp.minimum(gain, 0.05), 1 / jnp.maximum(earlier, 1))

    delta = weight * join(kind.innovation(before, seen.statistic, after))
    delta = _tame(delta, tuner.rms)
    rms = jnp.hypot(jnp.sqrt(1 - rms_gain) * tuner.rms, jnp.sqrt(rms_gain) * delta)
    agreement = _average(
        divide(delta, rms) * divide(tuner.trend, rms), live & (rms > 0)
    )
    trend, rms = select(
        live, (lerp(tuner.trend, delta, gain), rms), (tuner.trend, tuner.rms)
    )

    change = jnp.clip(agreement, -0.5, 0.5)
    # Past 10,000 values and 1,000 steps, the lag of a longer memory outweighs its gain.
    slowest = jnp.minimum(1e-4 * total, 1e-3)
    if type(kind) is Mean:
        # A mean of exactly 0 may be that of a rare event, which a high first rate would
        # forget at once. So until a review knows better, keep all that was seen.
        sparse = ((seen.statistic[0] == 0) & (seen.selected(total) > 0)).any(
            -1, keepdims=True
        )
        limits = select(
            sparse & (tuner.sway == 0), (0, slowest), (tuner.floor, tuner.ceiling)
        )
        tuner = tuner._replace(floor=limits[0], ceiling=limits[1])
    floor = jnp.maximum(tuner.floor, slowest)
    # The ceiling does not drag the wish down. A rate that each dip of it reset would
    # rise too slowly afterwards, and the lag would make the parameters swing.
    wish = jnp.where(tuner.wish > 0, tuner.wish, tuner.rate) * jnp.exp(change)
    wish = jnp.clip(wish, floor, 1)
    new = jnp.where(tuner.ceiling > 0, jnp.clip(tuner.ceiling, floor, wish), wish)
    return tuner._replace(wish=wish, rate=new, trend=trend, rms=rms)


class Finding(NamedTuple):
    """What a review learns about each row of a marker.

    Attributes:
        speed: The drift, as a share of the noise. 0 where it is not `known`.
        known: Whether any entry has been measured.
        values: How many independent values a batch is worth.
    """

    speed: jax.Array
    known: jax.Array
    values: jax.Array


@functools.partial(jax.jit, static_argnames=["layout"])
def measure(
    memory: jax.Array,
    before: Parts,
    after: Parts,
    seen: Observation,
    earlier: Observation,
    horizon: jax.Array,
    *,
    layout: Layout,
) -> tuple[Tracker, Finding]:
    """Compares what one batch shows at the present and at earlier parameters.

    Args:
        memory: The state after the step.
        before: The estimate before it.
        after: The new estimate.
        seen: The batch's statistic.
        earlier: The same at the parameters of ``horizon`` steps ago.
        horizon: 0 if there are none yet.
        layout: That of the memory.
    """
    new, kind = layout.unpack(memory), layout.kind
    tuner, horizon = new.tuner, horizon.astype(memory.dtype)
    observed = (new.counts.age > 1) & (horizon > 0)
    for look in (seen, earlier):
        observed &= look.ran & (look.selected(jnp.array(1)) > 0)

    last = tuple(jnp.split(tuner.last, kind.parts, -1))
    moved = join(kind.distance(earlier.statistic, seen.statistic, after))
    error = join(kind.distance(before, seen.statistic, after))
    jump = join(kind.distance(last, after, last))
    error, jump = (jnp.minimum(x, kind.largest_noise) for x in (error, jump))
    live, first = for_parts(observed, kind) & jnp.isfinite(error), tuner.noise == 0

    # At a high rate the estimate keeps up with ordered data, and only its jumps tell.
    error = _tame(jnp.maximum(error, jump), tuner.noise)
    noise = lerp(tuner.noise, error, jnp.where(first, 1, 1 / 16))
    drift = lerp(
        tuner.drift, divide(moved, jnp.sqrt(horizon)), jnp.where(first, 1, 1 / 8)
    )
    drift, noise = select(
        live, (jnp.fmin(drift, noise), noise), (tuner.drift, tuner.noise)
    )

    votes = noise > 0
    known, speed = votes.any(-1, keepdims=True), _average(divide(drift, noise), votes)
    sway = _average(divide(jnp.abs(tuner.trend), noise), votes)
    sway = lerp(tuner.sway, jnp.minimum(sway, 1), jnp.where(tuner.sway > 0, 1 / 16, 1))
    values = jnp.where(known, _worth(kind, after, speed, noise), jnp.inf)
    finding = Finding(
        speed=speed,
        known=known,
        values=jnp.minimum(values, new.counts.mass.max(-1, keepdims=True)),
    )
    # An outlier has thrown the estimate far outside the data, so start afresh. Those
    # that recur are part of the data, so each restart takes a far larger one.
    far = 30 * _OUTLIER**tuner.restarts * tuner.noise
    spoilt = (~first & (jump > far)).any(-1, keepdims=True)
    tuner = tuner._replace(
        restarts=jnp.where(spoilt, tuner.restarts + 1, tuner.restarts)
    )
    age, adjoint_age = select(spoilt, (0, 0), (new.counts.age, new.adjoint_age))
    tuner = tuner._replace(sway=sway, last=join(after), drift=drift, noise=noise)
    counts = new.counts._replace(age=age)
    return Tracker(new.adjoint, adjoint_age, counts, tuner), finding


def _worth(kind: Mean, value: Parts, speed: jax.Array, noise: jax.Array) -> jax.Array:
    """The most values that a batch counts for. A skewed one is noisy for its size."""
    votes = noise > 0
    if isinstance(kind, Moments):  # They are measured in units of their own size.
        precision = 1 / _average(noise, votes)
    else:
        size = _average(jnp.abs(kind.magnitude(value)), votes)
        # Where the parameters move fast, noise is no sign of skew. Moments are left out
        # of this, because a deep network's drift is overstated.
        precision = jnp.maximum(divide(size, _average(noise, votes)), 100 * speed)
    return 32 * jnp.square(precision)


@jax.jit
def limit(
    tracker: Tracker, finding: Finding, fastest: jax.Array, rows: jax.Array
) -> jax.Array:
    """Returns the memory with new limits on its rate.

    Args:
        tracker: From `measure`.
        finding: The same.
        fastest: The highest speed of any marker of the loss.
        rows: The length of the batch.
    """
    tuner = tracker.tuner
    # This rate keeps the lag below an eighth of a batch's noise, and below twice what
    # the data alone moves the estimate by. A faster one would only chase the data.
    enough = jnp.square(divide(finding.speed, jnp.minimum(1 / 8, 2 * tuner.sway)))
    # One quiet review must not freeze an estimate that rests on a few batches.
    ceiling = jnp.maximum(enough, tuner.rate / (1 + 4 * PERIOD * tuner.rate))
    ceiling = jnp.where(finding.known, jnp.minimum(ceiling, 1), tuner.ceiling)
    # A large batch has little bias to remove, and its own statistics cancel noise in
    # its gradient. So all markers keep to those until the parameters nearly rest.
    values = jnp.minimum(finding.values, rows.astype(enough.dtype))
    large = jnp.minimum(values / _LARGE_BATCH, 1) ** 4
    moving = jnp.minimum(jnp.square(60 * fastest.astype(large.dtype)), 1)
    floor = large * jnp.where(finding.known, moving, jnp.where(tuner.ceiling, 0, 1))
    return pack(tracker._replace(tuner=tuner._replace(floor=floor, ceiling=ceiling)))


def accept(memory: jax.Array, value: jax.Array, layout: Layout) -> jax.Array:
    """The memory for an estimate that was set from outside, and so is no outlier."""
    tracker = layout.unpack(memory)
    return pack(tracker._replace(tuner=tracker.tuner._replace(last=value)))


def _tame(x: jax.Array, usual: jax.Array) -> jax.Array:
    """Clips an outlier, unless its usual size is unknown."""
    limit = jnp.where(usual > 0, _OUTLIER * usual, jnp.inf)
    return jnp.clip(x, -limit, limit)


def _average(x: jax.Array, votes: jax.Array) -> jax.Array:
    """The mean of each row's entries that have a vote."""
    terms = jnp.stack([jnp.where(votes, x, 0), votes.astype(x.dtype)])
    return divide(*terms.sum(-1, keepdims=True))
