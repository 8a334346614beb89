"""One step of the estimator: the phases of `_trackers` around one pass of the loss."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import lax

from compjax import _axes, _groups, _rates, _trackers
from compjax._dependence import Role
from compjax._interpreter import Marker, Program
from compjax._rates import Rate
from compjax._statistics import Parts
from compjax._trackers import Observation, Prior
from compjax.state import CompositionalState

# How many non-finite gradients may be replaced by zeros before they are passed on:
# until the first finite one, and while the cause is an estimate still at 0.
_PATIENCE = 100
_PATIENCE_AT_ZERO = 10_000


class Plan(NamedTuple):
    """A traced loss and the settings of its step.

    Attributes:
        program: The loss.
        roles: Each marker's part in it.
        rates: Each marker's rate.
        adjoint_rate: The adjoints' rate, if it is another.
        warmup_steps: The number of first steps with a zero gradient.
        axes: The named axes over which the batch is split.
    """

    program: Program
    roles: Sequence[Role]
    rates: Sequence[Rate]
    adjoint_rate: Rate | None
    warmup_steps: int | jax.Array
    axes: _axes.Names


def step(
    plan: Plan, params: Any, batch: Any, state: CompositionalState
) -> tuple[Any, Any, CompositionalState]:
    """Returns the loss's output, the gradient estimate and the new state."""
    warming = state.steps < plan.warmup_steps
    groups = _groups.group(state.estimates)
    values = [estimate.parts for estimate in state.estimates]

    def fixed(rate: Rate | None, dtype: jnp.dtype) -> jax.Array | None:
        if rate is None or _rates.is_auto(rate):
            return None
        return _rates.at_step(rate, state.steps, dtype)

    prepared, priors = [], {}
    for group, tracker in zip(groups, state.trackers, strict=True):
        dtype = tracker.mass.dtype
        rate = fixed(plan.rates[min(group.lanes)], dtype)
        value = group.stack(values)
        prior = _trackers.prepare(tracker, value, rate, fixed(plan.adjoint_rate, dtype))
        prepared.append((group, tracker, prior, rate))
        priors.update(group.split(prior))

    ordered = [priors[index] for index in range(len(values))]
    output, grads, seen, cotangents = _differentiate(plan, ordered, params, batch)

    finite = [jnp.isfinite(g).all() for g in jax.tree.leaves(grads)]
    sound = functools.reduce(jnp.logical_and, finite, jnp.array(True))
    sound = _axes.everywhere(sound, plan.axes)
    skipped = singular = jnp.array(False)
    estimates, trackers = list(state.estimates), []
    for group, tracker, prior, rate in prepared:
        value, tracker, bad, at_zero = _trackers.update(
            tracker,
            prior,
            group.stack(seen),
            group.stack(cotangents),
            rate,
            sound,
            warming,
            kind=group.form.kind,
        )
        trackers.append(tracker)
        skipped, singular = skipped | bad, singular | at_zero
        for index, parts in group.split(value).items():
            parts = tuple(part.reshape(values[index][0].shape) for part in parts)
            estimates[index] = estimates[index].with_parts(parts)

    patience = jnp.where(state.started, 0, _PATIENCE)
    patience = jnp.where(singular, _PATIENCE_AT_ZERO, patience)
    withhold = ~sound & ~warming & (state.withheld < patience)
    state = state._replace(
        estimates=tuple(estimates),
        trackers=tuple(trackers),
        steps=optax.safe_increment(state.steps),
        skipped=_trackers.count(state.skipped, skipped),
        withheld=_trackers.count(state.withheld, withhold),
        started=state.started | (sound & ~warming),
    )
    grads = jax.tree.map(lambda g: jnp.where(warming | withhold, 0, g), grads)
    return output, grads, state


def _differentiate(
    plan: Plan, priors: Sequence[Prior], params: Any, batch: Any
) -> tuple[Any, Any, list[Observation], list[Parts]]:
    """Returns the loss's output, its gradient, and what each marker saw both ways."""

    def handler(
        marker: Marker, given: Any, statistic: Parts, weight: jax.Array | None
    ) -> tuple[Parts, Any]:
        (prior, probe), role = given, plan.roles[marker.index]
        # Averaging a cotangent that only depends on estimates would make it lag twice.
        automatic = (
            _rates.is_auto(plan.rates[marker.index]) and plan.adjoint_rate is None
        )
        like = prior.value[0]

        def rows(x: jax.Array) -> jax.Array:
            return _axes.replicate(x).reshape(like.shape).astype(like.dtype)

        total = jnp.full((*like.shape[:-1], 1), role.total, like.dtype)
        weight = total if weight is None else rows(weight)
        seen = Observation(tuple(map(rows, statistic)), weight, total)
        estimate, term = _trackers.substitute(
            prior,
            probe,
            seen if role.differentiable else lax.stop_gradient(seen),
            kind=marker.tag.kind,
            masked=marker.tag.masked,
            averaged=role.noisy or not automatic,
        )
        estimate = tuple(
            _axes.shard_like(new.reshape(old.shape).astype(old.dtype), old)
            for new, old in zip(estimate, statistic, strict=True)
        )
        return estimate, (lax.stop_gradient(seen), term)

    def blank(prior: Prior) -> Any:
        column = prior.rate[..., :1]
        seen = Observation(prior.value, prior.mass, column)
        return optax.tree.zeros_like((seen, column))

    def objective(params: Any, probes: Sequence[Parts]) -> tuple[jax.Array, Any]:
        given = list(zip(priors, probes, strict=True))
        blanks = [blank(prior) for prior in priors]
        output, results = plan.program.run(handler, given, blanks, params, batch)
        leaves = jax.tree.leaves(output)
        total = loss = _axes.average_varying(jnp.asarray(leaves[0]), plan.axes)
        for _, term in results:
            total += term.sum().astype(loss.dtype)
        return total, (loss, leaves[1:], [seen for seen, _ in results])

    probes = [optax.tree.zeros_like(prior.value) for prior in priors]
    gradient = jax.grad(objective, argnums=(0, 1), has_aux=True)
    derivatives, (loss, aux, seen) = gradient(params, probes)
    loss, (grads, cotangents) = _axes.average(
        (loss, derivatives), _axes.unchecked(plan.axes)
    )
    output = jax.tree.unflatten(jax.tree.structure(plan.program.output), [loss, *aux])
    return output, grads, seen, cotangents
