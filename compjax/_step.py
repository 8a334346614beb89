"""One step of the estimator: the phases of `_trackers` around one pass of the loss."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from compjax import (
    _control,
    _groups,
    _memory,
    _rates,
    _review,
    _tables,
    _trackers,
    _withholding,
)
from compjax._gradient import differentiate
from compjax._plan import Plan
from compjax._rates import Rate
from compjax._statistics import Moments, Parts
from compjax._tuning import ENOUGH_VALUES
from compjax.state import CompositionalState, Estimate


class _Begun(NamedTuple):
    """A group of markers before the loss runs. The names are those of `_trackers`."""

    group: _groups.Group
    memory: jax.Array
    total: Any
    fixed: jax.Array | None
    prepared: tuple[_trackers.Prior, jax.Array]
    starts: list[Any]


def step(plan: Plan, state: CompositionalState) -> tuple[Any, Any, CompositionalState]:
    """Returns the loss's output, the gradient estimate and the new state."""
    groups = zip(_groups.group(state.estimates), state.trackers, strict=True)
    begun = [_begin(plan, group, memory, state.steps) for group, memory in groups]
    priors: dict[int, _trackers.Prior] = {}
    for b in begun:
        priors |= b.group.split(b.prepared[0], b.starts)
    tables = state.tables_by_marker()
    for i, table in tables.items():
        if (rate := _fixed(plan.rates[i], state.steps, table.memory)) is not None:
            rate = jnp.full_like(table.current_rate, rate)
            tables[i] = table._replace(current_rate=rate)

    output, grads, seen, cotangents = differentiate(
        plan, state.estimates, priors, tables
    )

    observations = [b.group.stack(seen) for b in begun]
    warming = _warming(plan, state, begun, observations)
    arrays = {i: e.arrays for i, e in enumerate(state.estimates)}
    stepped, statuses = [], [jnp.int32(_trackers.FINE)]
    for b, observed in zip(begun, observations, strict=True):
        new, status = _finish(b, arrays, observed, cotangents, warming)
        arrays |= b.group.split(_memory.join(new.after), b.starts)
        stepped.append(new)
        statuses.append(status)
    values = dict(arrays)
    for i, table in tables.items():
        tune = _rates.is_auto(plan.rates[i])
        arrays[i], tables[i] = _tables.update(table, arrays[i], seen[i], tune)
        values[i] = seen[i].value
        statuses.append(jnp.int32(_trackers.NOT_FINITE) * seen[i].bad_values.any())
    status = jnp.stack(statuses).max()
    state = state._replace(
        estimates=tuple(map(Estimate.with_arrays, state.estimates, arrays.values())),
        trackers=tuple(new.memory for new in stepped),
        tables=tuple(tables.values()),
    )
    tuned = {n: stepped[n] for n, b in enumerate(begun) if b.fixed is None}
    state = _review.review(plan, state, tuned, list(values.values()))

    loss = jax.tree.leaves(output)[0]
    withhold = _withholding.withhold(
        plan, state, stepped, loss, grads, status
    ) & ~jnp.asarray(warming)
    # The last condition never holds. It puts the review before the optimiser's update,
    # which XLA can then make in place rather than on a copy of the parameters.
    silent = warming | withhold | (state.anchor[-1] < 0)
    state = state._replace(
        steps=optax.safe_increment(state.steps),
        skipped=_count(state.skipped, status == _trackers.NOT_FINITE),
        withheld=_count(state.withheld, withhold),
        started=state.started | ~silent,
    )
    return output, jax.tree.map(lambda g: jnp.where(silent, 0, g), grads), state


def _begin(
    plan: Plan, group: _groups.Group, memory: jax.Array, step: jax.Array
) -> _Begun:
    total = group.column([role.total for role in plan.roles]).astype(memory.dtype)
    rate = _fixed(plan.rates[min(group.lanes)], step, memory)
    adjoint_rate = _fixed(plan.adjoint_rate, step, memory)
    prepared = _trackers.prepare(memory, total, rate, adjoint_rate, layout=group.layout)
    starts = _control.offsets(group.lengths, step)
    return _Begun(group, memory, total, rate, prepared, starts)


def _finish(
    begun: _Begun,
    arrays: dict[int, Any],
    seen: _memory.Observation,
    cotangents: dict[int, Parts],
    warming: Any,
) -> tuple[_groups.Stepped, jax.Array]:
    """A group after the step, and its status."""
    group, memory, total, fixed, prepared, _ = begun
    before = tuple(jnp.split(group.stack(arrays), group.layout.kind.parts, -1))
    cotangent = group.stack(cotangents)
    after, memory, status = _trackers.update(
        memory,
        before,
        prepared,
        seen,
        cotangent,
        total,
        fixed,
        warming,
        layout=group.layout,
    )
    return _groups.Stepped(group, memory, before, after, seen, cotangent), status


def _fixed(rate: Rate | None, step: jax.Array, like: jax.Array) -> jax.Array | None:
    if rate is None or _rates.is_auto(rate):
        return None
    return _rates.at_step(rate, step, like.dtype)


def _count(counter: jax.Array, condition: Any) -> jax.Array:
    """Adds 1 to an int32 counter where ``condition`` holds, without overflow."""
    return jnp.where(condition, optax.safe_increment(counter), counter)


def _warming(
    plan: Plan,
    state: CompositionalState,
    begun: Sequence[_Begun],
    seen: Sequence[_memory.Observation],
) -> Any:
    """Whether this is a warm-up step, given what the self-tuning markers saw."""
    if plan.warmup_steps is not None:
        return state.steps < plan.warmup_steps
    # A variance of a few values can be nearly 0, and its gradient then explodes.
    too_few = [
        _trackers.too_few_values(b.memory, observed, b.total, layout=layout)
        for b, observed in zip(begun, seen, strict=True)
        if isinstance((layout := b.group.layout).kind, Moments)
        and b.fixed is None
        and (layout.masked or b.total.min() < ENOUGH_VALUES)
    ]
    return jnp.array([False, *too_few]).any() & (state.steps < ENOUGH_VALUES - 1)
