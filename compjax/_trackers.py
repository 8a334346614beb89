"""One step of tracking, as pure functions on small arrays.

Every array here has shape ``(..., entries)``, or ``(..., 1)`` where all entries agree.
Each index of the leading axes is an independent *row*: one marker, or one iteration
or lane of a marker under `scan` or `vmap`. A step has three phases:

1. `prepare` fixes the rates, before the loss runs.
2. `substitute` gives the loss a new estimate in place of a batch statistic.
3. `update` does the bookkeeping, once the cotangents are known.

The equations are in docs/algorithm.md.
"""

import functools
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import optax
from jax import lax

from compjax import _rates
from compjax._statistics import LogMeanExp, Mean, Parts, divide, lerp

T = TypeVar("T")

_SLOWEST_SHARE_RATE = 1e-5
_FEW_VALUES = 32


class Tracker(NamedTuple):
    """What is remembered about statistics besides their estimates.

    Attributes:
        age: Steps since an entry was first observed.
        sightings: How many of those steps had values for it.
        mass: The moving average of the number of values selected.
        usual_share: The long-run share of values that are selected.
        adjoint: The moving average of the cotangent, in the statistic's units.
        adjoint_age: The number of cotangents in that average.
        moved: Whether the estimate (for moments, the variance) was ever not 0.
        tuner: The state of the rate.
    """

    age: jax.Array
    sightings: jax.Array
    mass: jax.Array
    usual_share: jax.Array
    adjoint: Parts
    adjoint_age: jax.Array
    moved: jax.Array
    tuner: _rates.Tuner


class Prior(NamedTuple):
    """What a step knows about statistics before it sees the batch."""

    value: Parts
    rate: jax.Array
    mass: jax.Array
    usual_share: jax.Array
    share_rate: jax.Array
    adjoint: Parts
    adjoint_rate: jax.Array
    moved: jax.Array


class Observation(NamedTuple):
    """A batch's statistic over ``weight`` of ``total`` values.

    ``total`` is 0 for a marker that did not run.
    """

    statistic: Parts
    weight: jax.Array
    total: jax.Array


class _Posterior(NamedTuple):
    value: Parts
    mass: jax.Array
    usual_share: jax.Array
    share: jax.Array
    restart: jax.Array


def init(value: Parts, masked: bool) -> Tracker:
    """The tracker for rows that have seen nothing."""
    shape, dtype = value[0].shape, value[0].dtype
    counts = shape if masked else (shape[0], 1)

    def zeros() -> Parts:
        return tuple(jnp.zeros(shape, dtype) for _ in value)

    return Tracker(
        age=jnp.zeros(counts, jnp.int32),
        sightings=jnp.zeros(counts, jnp.int32),
        mass=jnp.zeros(counts, dtype),
        usual_share=jnp.zeros(counts, dtype),
        adjoint=zeros(),
        adjoint_age=jnp.zeros(shape, jnp.int32),
        moved=jnp.zeros(shape, bool),
        tuner=_rates.Tuner(jnp.ones((shape[0], 1), dtype), zeros(), zeros()),
    )


@jax.jit
def prepare(
    tracker: Tracker,
    value: Parts,
    rate: jax.Array | None,
    adjoint_rate: jax.Array | None,
) -> Prior:
    """Fixes a step's rates. None means self-tuning, and the same as ``rate``."""
    dtype = value[0].dtype
    # No rate is below 1/k, so an average is never biased towards its initial 0.
    floor = 1 / (tracker.age.astype(dtype) + 1)
    adjoint_age = tracker.adjoint_age.astype(dtype)
    adjoint_floor = 1 / (adjoint_age + 1)
    if rate is None:
        rate = tracker.tuner.current_rate * _presence(tracker)
        # The first cotangents come from poor estimates. This fades them as 1/k^2.
        adjoint_floor = 2 / (adjoint_age + 2)
    if adjoint_rate is None:
        adjoint_rate = rate
    return Prior(
        value=value,
        rate=jnp.maximum(rate, floor),
        mass=tracker.mass,
        usual_share=tracker.usual_share,
        share_rate=jnp.maximum(_SLOWEST_SHARE_RATE, floor),
        adjoint=tracker.adjoint,
        adjoint_rate=jnp.maximum(adjoint_rate, adjoint_floor),
        moved=tracker.moved,
    )


def _presence(tracker: Tracker) -> jax.Array:
    """The share of steps that had values for each entry."""
    dtype = tracker.mass.dtype
    sightings = jnp.maximum(tracker.sightings, 1).astype(dtype)
    return sightings / jnp.maximum(tracker.age, 1).astype(dtype)


def too_few_values(tracker: Tracker, seen: Observation) -> jax.Array:
    """Whether an entry has had too few values to train with, this batch's included."""
    earlier = tracker.usual_share * tracker.age.astype(seen.total.dtype) * seen.total
    few = jnp.round(earlier + seen.weight) < _rates.ENOUGH_VALUES
    return (few & (seen.total > 0)).any()


def _observe(kind: Mean, prior: Prior, seen: Observation) -> _Posterior:
    mass = lerp(prior.mass, seen.weight, prior.rate)
    gain = jnp.minimum(divide(prior.rate * seen.weight, mass), 1)
    value = kind.blend(prior.value, seen.statistic, gain)
    share = divide(seen.weight, seen.total)
    usual_share = lerp(prior.usual_share, share, prior.share_rate)
    # Cotangents taken at the initial 0 may be huge, and say nothing about later ones.
    restart = ~prior.moved & (value[-1] != 0)
    return _Posterior(value, mass, usual_share, share, restart)


@functools.partial(jax.jit, static_argnames=["kind", "masked", "averaged"])
def substitute(
    prior: Prior,
    probe: Parts,
    seen: Observation,
    *,
    kind: Mean,
    masked: bool,
    averaged: bool,
) -> tuple[Parts, jax.Array]:
    """Returns the new estimate, and for each row a term to add to the loss.

    The adjoint ``(1 - a) * old + a * cotangent`` must flow into the batch statistic.
    The estimate's derivative carries the second summand. The term, whose value is 0,
    carries the first. So the step is the plain gradient of a plain function, and
    every JAX transformation handles it without a custom rule.

    Args:
        prior: The result of `prepare`.
        probe: Zeros, whose gradient is the cotangent in the statistic's units.
        seen: This batch's statistic.
        kind: The kind of statistic.
        masked: Whether fewer than all values may be selected.
        averaged: Whether to average the cotangent, or to use it as it comes.
    """
    new = _observe(kind, prior, lax.stop_gradient(seen))
    statistic, importance = seen.statistic, jnp.ones_like(new.share)
    if masked:
        statistic = _select(seen.weight > 0, statistic, new.value)
        importance = divide(new.share, new.usual_share)
    rate = jnp.where(new.restart, 1, prior.adjoint_rate) if averaged else 1.0

    estimate, term = [], jnp.zeros_like(new.value[0])
    for value, unit, contribution, zero, adjoint in zip(
        new.value,
        kind.units(new.value),
        kind.linearize(statistic, new.value),
        probe,
        prior.adjoint,
        strict=True,
    ):
        tangent = importance * (contribution - lax.stop_gradient(contribution))
        estimate.append(value + (unit * zero + rate * tangent))
        if averaged:
            term += (1 - rate) * adjoint / unit * tangent
    return tuple(estimate), term.sum(-1, keepdims=True)


@functools.partial(jax.jit, static_argnames=["kind"])
def update(
    tracker: Tracker,
    prior: Prior,
    seen: Observation,
    cotangent: Parts,
    rate: jax.Array | None,
    sound: jax.Array,
    warming: jax.Array,
    *,
    kind: Mean,
) -> tuple[Parts, Tracker, jax.Array, jax.Array]:
    """Finishes a step. A row whose estimate would not be finite stays as it was.

    Args:
        tracker: The state before the step.
        prior: The result of `prepare`.
        seen: This batch's statistic.
        cotangent: The gradient of the probe.
        rate: The fixed rate, or None to tune it.
        sound: Whether the gradient was finite. If not, the adjoints stay.
        warming: Whether this is a warm-up step. Its cotangents count as 0: in a deep
            network they can be 1e10 times too large, and would take long to fade.
        kind: The kind of statistic.

    Returns:
        The estimates, the tracker, whether some row was not finite, and whether the
        loss is singular at an estimate that has yet to leave 0.
    """
    new = _observe(kind, prior, seen)
    finite = _finite(new.value).all(-1, keepdims=True)
    accept = finite & (seen.total > 0)
    observed = seen.weight > 0

    if rate is None:
        tuner = _tune(kind, tracker, prior, seen, new)
    else:
        rate = jnp.broadcast_to(rate, seen.total.shape)
        tuner = tracker.tuner._replace(current_rate=rate)

    usable = warming | (sound & _finite(cotangent))
    adjoint_rate = jnp.where(new.restart, 1, prior.adjoint_rate)
    adjoint = tuple(
        jnp.where(usable, lerp(old, jnp.where(warming, 0, fresh), adjoint_rate), old)
        for old, fresh in zip(tracker.adjoint, cotangent, strict=True)
    )
    updated = Tracker(
        age=count(tracker.age, observed | (tracker.age > 0)),
        sightings=count(tracker.sightings, observed),
        mass=new.mass,
        usual_share=new.usual_share,
        adjoint=adjoint,
        adjoint_age=count(jnp.where(new.restart, 0, tracker.adjoint_age), usable),
        moved=tracker.moved | new.restart,
        tuner=tuner,
    )
    singular = accept & ~updated.moved & ~_finite(cotangent)
    value, tracker = _select(accept, (new.value, updated), (prior.value, tracker))
    return value, tracker, ~finite.all(), singular.any()


def _tune(
    kind: Mean, tracker: Tracker, prior: Prior, seen: Observation, new: _Posterior
) -> _rates.Tuner:
    tuner = tracker.tuner
    unseen = (tracker.age == 0).all(-1, keepdims=True)
    rate = jnp.where(unseen, _rates.first_rate(seen.total), tuner.current_rate)
    tuner = tuner._replace(current_rate=rate)
    if isinstance(kind, LogMeanExp):
        # A few heavy-tailed values move the estimate, and so the units, by a lot.
        factor = kind.change_of_units(prior.value, new.value)
        few = seen.total < _FEW_VALUES
        tuner = _select(few, _rates.change_units(tuner, factor), tuner)
    weight = divide(seen.weight, new.mass) * _presence(tracker)
    innovations = kind.innovation(prior.value, seen.statistic, new.value)
    return _rates.tune(
        tuner,
        tuple(weight * part for part in innovations),
        seen.weight > 0,
        tracker.sightings.astype(weight.dtype),
        seen.total,
    )


def _finite(parts: Parts) -> jax.Array:
    return functools.reduce(jnp.logical_and, map(jnp.isfinite, parts))


def count(counter: jax.Array, condition: jax.Array) -> jax.Array:
    """Adds 1 to an int32 counter where ``condition`` holds, without overflow."""
    return jnp.where(condition, optax.safe_increment(counter), counter)


def _select(condition: jax.Array, chosen: T, other: T) -> T:
    return jax.tree.map(functools.partial(jnp.where, condition), chosen, other)
