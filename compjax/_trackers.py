"""One step of tracking, as pure functions on small arrays. It has three phases:

1. `prepare` fixes a group's rates, before the loss runs.
2. `substitute` gives the loss a new estimate in place of one marker's statistic.
3. `update` does the group's bookkeeping, once the cotangents are known.

Only the second is repeated for each marker, so it does as little as it can. The
equations are in docs/algorithm.md.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from compjax import _memory, _tuning
from compjax._memory import Counts, Layout, Observation, Tracker, for_parts, join
from compjax._statistics import Mean, Parts, divide, lerp, select

FINE, SINGULAR, NOT_FINITE = 0, 1, 2

STEEP = 1e4
"""A cotangent this large, at an estimate of 0, may mean a division by 0."""

_SLOWEST_SHARE_RATE = 1e-5


class Prior(NamedTuple):
    """What a step knows about statistics before it sees the batch.

    Attributes:
        rate: With a mask, the step's rate. Without, the gain is known, and this is it.
        counts: With a mask, what the gain depends on.
        adjoint_rate: The weight of the new cotangent in the adjoint.
        adjoint: The old adjoint, times the rest of the weight.
    """

    rate: jax.Array
    counts: Counts | None
    adjoint_rate: jax.Array
    adjoint: Parts


@functools.partial(jax.jit, static_argnames=["layout"])
def prepare(
    memory: jax.Array,
    total: jax.Array,
    rate: jax.Array | None,
    adjoint_rate: jax.Array | None,
    *,
    layout: Layout,
) -> tuple[Prior, jax.Array]:
    """Returns the `Prior`, and the step's rate.

    Args:
        memory: The group's state before the step.
        total: The number of values behind each row's entries, selected or not.
        rate: The fixed rate, or None for the tuned one.
        adjoint_rate: The adjoints' rate, if it is another.
        layout: That of the memory.
    """
    old = layout.unpack(memory)
    if rate is None:
        rate = _tuning.rate(old.tuner, total) * old.counts.presence
        # The first cotangents come from poor estimates. This fades them as 1/k^2.
        adjoint_floor = 2 / (old.adjoint_age + 2)
    else:
        adjoint_floor = 1 / (old.adjoint_age + 1)
    adjoint_rate = rate if adjoint_rate is None else adjoint_rate
    adjoint_rate = jnp.maximum(adjoint_rate, adjoint_floor)
    parts = jnp.split(old.adjoint, layout.kind.parts, -1)
    adjoint = tuple((1 - adjoint_rate) * part for part in parts)
    # No rate is below 1/k, so an average is never biased towards its initial 0.
    rate = jnp.maximum(rate, 1 / (old.counts.age + 1))
    if layout.masked:
        return Prior(rate, old.counts, adjoint_rate, adjoint), rate
    gain, _ = _count(old.counts, rate, total, total)
    return Prior(gain, None, adjoint_rate, adjoint), rate


def _count(
    old: Counts, rate: jax.Array, weight: jax.Array, total: Any
) -> tuple[jax.Array, Counts]:
    """The gain and the new counts, when ``weight`` of ``total`` values are selected."""
    mass, slow = lerp(old.mass, weight, rate), 1 / (old.age + 1)
    slow = jnp.maximum(slow, _SLOWEST_SHARE_RATE)
    return jnp.minimum(divide(rate * weight, mass), 1), Counts(
        age=jnp.where((weight > 0) | (old.age > 0), old.age + 1, 0),
        presence=lerp(old.presence, (weight > 0).astype(mass.dtype), slow),
        usual_share=lerp(old.usual_share, divide(weight, total), slow),
        mass=mass,
    )


@jax.custom_jvp
def _with_derivative(value: jax.Array, of: jax.Array) -> jax.Array:
    """``value + (of - stop_gradient(of))``, with nothing to compute."""
    return value


_with_derivative.defjvp(lambda primals, tangents: (primals[0], tangents[1]))


@functools.partial(jax.jit, static_argnames=["total", "kind", "averaged"])
def substitute(
    prior: Prior,
    old: jax.Array,
    probe: Parts,
    statistic: Parts,
    weight: jax.Array | None,
    *,
    total: int,
    kind: Mean,
    averaged: bool,
) -> tuple[Parts, Observation, jax.Array]:
    """Returns the new estimate, what was seen, and a term to add to the loss.

    The adjoint ``(1 - a) * old + a * cotangent`` must flow into the batch statistic.
    The estimate's derivative carries the second summand, and the term's the first. So
    the step is the plain gradient of a plain function.

    Args:
        prior: The marker's rows of the result of `prepare`.
        old: Its estimate, with the parts side by side.
        probe: Zeros, whose gradient is the cotangent.
        statistic: This batch's statistic.
        weight: With a mask, the number of values selected for each entry.
        total: The number of values behind each entry, selected or not.
        kind: The kind of statistic.
        averaged: Whether to average the cotangent, or to use it as it comes.
    """
    batch = _memory.observation(statistic, weight, old)
    seen, inputs = lax.stop_gradient(batch), batch.statistic
    gain = prior.rate
    importance: jax.Array | None = None
    if prior.counts is not None and seen.weight is not None:
        gain, counts = _count(prior.counts, prior.rate, seen.weight, max(total, 1))
        importance = divide(seen.weight / max(total, 1), counts.usual_share)
    value = kind.blend(tuple(jnp.split(old, kind.parts, -1)), seen.statistic, gain)
    if seen.weight is not None:
        inputs = select(seen.weight > 0, inputs, value)

    estimate, term = [], jnp.zeros_like(value[0])
    for new, per_unit, contribution, zero, adjoint in zip(
        value,
        kind.per_unit(value),
        kind.linearize(inputs, value),
        probe,
        prior.adjoint,
        strict=True,
    ):
        if importance is not None:
            contribution *= importance
        if averaged:
            term += adjoint * per_unit * contribution
            contribution *= prior.adjoint_rate
        estimate.append(_with_derivative(new, zero + contribution))
    return tuple(estimate), seen, term.sum()


@functools.partial(jax.jit, static_argnames=["layout"])
def too_few_values(
    memory: jax.Array, seen: Observation, total: jax.Array, *, layout: Layout
) -> jax.Array:
    """Whether an entry has had too few values to train with, this batch's included."""
    old = layout.unpack(memory).counts
    values = jnp.round(old.usual_share * old.age * total + seen.selected(total))
    return ((values < _tuning.ENOUGH_VALUES) & seen.ran).any()


@functools.partial(jax.jit, static_argnames=["layout"])
def update(
    memory: jax.Array,
    value: Parts,
    prepared: tuple[Prior, jax.Array],
    seen: Observation,
    cotangent: Parts,
    total: jax.Array,
    fixed: jax.Array | None,
    warming: Any,
    *,
    layout: Layout,
) -> tuple[Parts, jax.Array, jax.Array]:
    """Finishes a step. A row whose estimate would not be finite stays as it was.

    Args:
        memory: The group's state before the step.
        value: Its estimates before the step.
        prepared: The result of `prepare`.
        seen: This batch's statistics.
        cotangent: The gradient of the probes.
        total: The number of values behind each row's entries, selected or not.
        fixed: The fixed rate, or None to tune it.
        warming: Whether this is a warm-up step. Its cotangents count as 0: in a deep
            network they can be 1e10 times too large, and would take long to fade.
        layout: That of the memory.

    Returns:
        The estimates, the memory, and the worst status of any entry: `NOT_FINITE`, or
        `SINGULAR` where the loss is `STEEP` at an estimate of 0, or `FINE`.
    """
    old, kind, (prior, rate) = layout.unpack(memory), layout.kind, prepared
    gain, counts = _count(old.counts, rate, seen.selected(total), total)
    new = kind.blend(value, seen.statistic, gain)

    moved = (old.adjoint_age > 0) | (new[-1] != 0)
    gentle = _below(STEEP, cotangent[-1:]) & _below(jnp.inf, cotangent)
    status = jnp.where((new[-1] != 0) | gentle, FINE, SINGULAR)
    status = jnp.where(_below(jnp.inf, new), status, NOT_FINITE)
    status = status.astype(jnp.int32).max(-1, keepdims=True)

    if fixed is None:
        tuner = _tuning.follow(kind, old, value, new, seen, total, counts.mass)
    else:
        tuner = old.tuner._replace(rate=jnp.broadcast_to(fixed, total.shape))
    cotangent = tuple(map(jnp.divide, cotangent, kind.per_unit(new)))
    usable = warming | _below(jnp.inf, cotangent)
    fresh = jnp.where(warming, 0, join(cotangent))
    adjoint = lerp(old.adjoint, fresh, for_parts(prior.adjoint_rate, kind))
    adjoint = jnp.where(for_parts(usable, kind), adjoint, old.adjoint)
    adjoint_age = jnp.where(usable & moved, old.adjoint_age + 1, old.adjoint_age)
    updated = _memory.pack(Tracker(adjoint, adjoint_age, counts, tuner))
    accept = (status != NOT_FINITE) & seen.ran
    new, memory = select(accept, (new, updated), (value, memory))
    return new, memory, status.max()


def _below(limit: float, parts: Parts) -> jax.Array:
    return functools.reduce(jnp.logical_and, (jnp.abs(x) < limit for x in parts))
