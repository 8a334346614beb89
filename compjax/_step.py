"""One step of the estimator: the phases of `_trackers` around one pass of the loss."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import lax

from compjax import _axes, _groups, _rates, _tables, _trackers
from compjax._dependence import Role
from compjax._interpreter import Marker, Program
from compjax._rates import Rate
from compjax._statistics import Moments, Parts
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
        warmup_steps: The number of first steps with a zero gradient, if it is set.
        axes: The named axes over which the batch is split.
    """

    program: Program
    roles: Sequence[Role]
    rates: Sequence[Rate]
    adjoint_rate: Rate | None
    warmup_steps: int | jax.Array | None
    axes: _axes.Names


def step(
    plan: Plan, params: Any, batch: Any, state: CompositionalState
) -> tuple[Any, Any, CompositionalState]:
    """Returns the loss's output, the gradient estimate and the new state."""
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

    tables = {}
    for index, table in state.tables_by_marker().items():
        if (rate := fixed(plan.rates[index], table.memory.dtype)) is not None:
            table = table._replace(current_rate=jnp.full_like(table.current_rate, rate))
        tables[index] = table, values[index]

    output, grads, seen, cotangents = _differentiate(
        plan, priors, tables, params, batch
    )

    finite = [jnp.isfinite(g).all() for g in jax.tree.leaves(grads)]
    sound = functools.reduce(jnp.logical_and, finite, jnp.array(True))
    sound = _axes.everywhere(sound, plan.axes)
    observations = [group.stack(seen) for group in groups]
    if plan.warmup_steps is None:
        # A variance of a few values can be nearly 0, and its gradient then explodes.
        too_few = [
            _trackers.too_few_values(tracker, observed)
            for (group, tracker, _, rate), observed in zip(
                prepared, observations, strict=True
            )
            if isinstance(group.form.kind, Moments) and rate is None
        ]
        warming = jnp.array(too_few).any() & (state.steps < _rates.ENOUGH_VALUES - 1)
    else:
        warming = state.steps < plan.warmup_steps

    skipped = singular = jnp.array(False)
    estimates, trackers = list(state.estimates), []
    for (group, tracker, prior, rate), observed in zip(
        prepared, observations, strict=True
    ):
        value, tracker, bad, at_zero = _trackers.update(
            tracker,
            prior,
            observed,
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
    new_tables = []
    for index, (table, value) in tables.items():
        tune = _rates.is_auto(plan.rates[index])
        value, table = _tables.update(table, value, seen[index], tune)
        estimates[index] = estimates[index].with_parts(value)
        new_tables.append(table)
        skipped |= seen[index].bad_values.any()

    patience = jnp.where(state.started, 0, _PATIENCE)
    patience = jnp.where(singular, _PATIENCE_AT_ZERO, patience)
    withhold = ~sound & ~warming & (state.withheld < patience)
    state = state._replace(
        estimates=tuple(estimates),
        trackers=tuple(trackers),
        tables=tuple(new_tables),
        steps=optax.safe_increment(state.steps),
        skipped=_trackers.count(state.skipped, skipped),
        withheld=_trackers.count(state.withheld, withhold),
        started=state.started | (sound & ~warming),
    )
    grads = jax.tree.map(lambda g: jnp.where(warming | withhold, 0, g), grads)
    return output, grads, state


def _differentiate(
    plan: Plan,
    priors: dict[int, Prior],
    tables: dict[int, Any],
    params: Any,
    batch: Any,
) -> tuple[Any, Any, list[Any], dict[int, Parts]]:
    """Returns the loss's output, its gradient, and what each marker saw both ways."""

    def handler(
        marker: Marker, given: Any, statistic: Parts, weight: Any, rows: Any
    ) -> Any:
        seen = jax.tree.map(_axes.replicate, (statistic, weight, rows))
        if not plan.roles[marker.index].differentiable:
            seen = lax.stop_gradient(seen)
        track = _track_statistic if rows is None else _track_rows
        estimate, observation, term = track(plan, marker, given, *seen)
        estimate = tuple(
            _axes.shard_like(new.reshape(old.shape).astype(old.dtype), old)
            for new, old in zip(estimate, statistic, strict=True)
        )
        return estimate, (lax.stop_gradient(observation), term)

    def blank(marker: Marker) -> Any:
        if marker.index in tables:
            value, rows = tables[marker.index][1], marker.local_shape[0]
            return _tables.no_visit(value, len(marker.loops), rows), None
        prior = priors[marker.index]
        column = prior.rate[..., :1]
        return optax.tree.zeros_like(
            (Observation(prior.value, prior.mass, column), column)
        )

    def objective(params: Any, probes: dict[int, Parts]) -> tuple[jax.Array, Any]:
        markers = plan.program.markers
        given = [tables.get(i) or (priors[i], probes[i]) for i in range(len(markers))]
        output, results = plan.program.run(
            handler, given, list(map(blank, markers)), params, batch
        )
        leaves = jax.tree.leaves(output)
        total = loss = _axes.average_varying(jnp.asarray(leaves[0]), plan.axes)
        for term in jax.tree.leaves([term for _, term in results]):
            total += term.sum().astype(loss.dtype)
        return total, (loss, leaves[1:], [seen for seen, _ in results])

    probes = {i: optax.tree.zeros_like(prior.value) for i, prior in priors.items()}
    gradient = jax.grad(objective, argnums=(0, 1), has_aux=True)
    derivatives, (loss, aux, seen) = gradient(params, probes)
    loss, (grads, cotangents) = _axes.average(
        (loss, derivatives), _axes.unchecked(plan.axes)
    )
    output = jax.tree.unflatten(jax.tree.structure(plan.program.output), [loss, *aux])
    return output, grads, seen, cotangents


def _track_statistic(
    plan: Plan, marker: Marker, given: Any, statistic: Parts, weight: Any, rows: Any
) -> tuple[Parts, Any, Any]:
    """An ordinary marker's estimate, its observation, and its term of the loss."""
    (prior, probe), role = given, plan.roles[marker.index]
    like = prior.value[0]

    def flat(x: jax.Array) -> jax.Array:
        return x.reshape(like.shape).astype(like.dtype)

    total = jnp.full((*like.shape[:-1], 1), role.total, like.dtype)
    seen = Observation(
        tuple(map(flat, statistic)), total if weight is None else flat(weight), total
    )
    # Averaging a cotangent that only depends on estimates would make it lag twice.
    automatic = _rates.is_auto(plan.rates[marker.index]) and plan.adjoint_rate is None
    estimate, term = _trackers.substitute(
        prior,
        probe,
        seen,
        kind=marker.tag.kind,
        masked=marker.tag.masked,
        averaged=role.noisy or not automatic,
    )
    return estimate, seen, term


def _track_rows(
    plan: Plan, marker: Marker, given: Any, statistic: Parts, weight: Any, rows: Any
) -> tuple[Parts, Any, Any]:
    """The same for a table, which has no term."""
    table, value = given
    if weight is None:
        weight = jnp.full(marker.local_shape, plan.roles[marker.index].total)
    statistic, weight, noise = optax.tree.cast(
        (statistic, weight, rows.noise), table.memory.dtype
    )
    estimate, visit = _tables.substitute(
        table, value, statistic, weight, noise, rows.ids, kind=marker.tag.kind
    )
    return estimate, visit, None
