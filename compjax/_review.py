"""The occasional second look at a batch, at earlier parameters, that limits the rates.

It is a forward pass, as far as the last marker, on one step in 16.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from compjax import _anchor, _axes, _control, _memory, _tuning
from compjax._groups import Stepped
from compjax._interpreter import Marker
from compjax._plan import Plan
from compjax._statistics import Parts
from compjax.state import CompositionalState, Estimate


def first_anchor(params: Any) -> jax.Array:
    """A moving average of the parameters' sketch, then its mean age in steps."""
    return jnp.zeros(sum(_anchor.lengths(params)) + 1, jnp.float32)


def review(
    plan: Plan,
    state: CompositionalState,
    tuned: dict[int, Stepped],
    values: Sequence[Any],
) -> CompositionalState:
    """Returns the state with new limits on its rates, if a review is due.

    Args:
        plan: The step's loss and arguments.
        state: The state after the step, which is yet to be counted.
        tuned: The groups whose rates tune themselves, by the position of their tracker.
        values: What each marker gave the loss in this step.
    """
    groups, anchor, step = list(tuned.values()), state.anchor, state.steps
    # Each shard of split parameters would need an anchor of its own.
    whole = sum(_anchor.lengths(plan.params)) == len(anchor) - 1
    if not (groups and whole) or _axes.varies(plan.params):
        return state
    shards = lax.axis_size(plan.axes) if plan.axes else 1
    rows = [role.rows * shards for role in plan.roles]

    def look() -> tuple[list[jax.Array], jax.Array]:
        now, then, horizon = _anchor.sketch(plan.params), anchor[:-1], anchor[-1]
        change = jnp.where(horizon > 0, then - now, 0)
        params = _anchor.move(plan.params, change, step)
        earlier = _observe(plan, state.estimates, values, params)
        found = [
            _tuning.measure(
                g.memory,
                g.before,
                g.after,
                g.seen,
                g.group.stack(earlier),
                horizon,
                layout=g.group.layout,
            )
            for g in groups
        ]
        fastest = _largest([finding.speed for _, finding in found])
        memories = [
            _tuning.limit(*pair, fastest, g.group.column(rows))
            for g, pair in zip(groups, found, strict=True)
        ]
        # The anchor is kept about as old as the data in the youngest estimate.
        rate = _largest([tracker.tuner.rate for tracker, _ in found])
        kept = jnp.append(change, horizon) * jnp.maximum(1 - _tuning.PERIOD * rate, 0)
        kept = jnp.where(jnp.isfinite(kept), kept, 0)
        moved = kept + jnp.append(now, jnp.float32(_tuning.PERIOD))
        return lax.stop_gradient((memories, moved))

    # Multiples of the golden ratio never fall in step with a cycle in the data.
    phase = step.astype(jnp.uint32) * jnp.uint32(2654435769)
    unchanged = [g.memory for g in groups], anchor
    memories, anchor = _control.when(phase < 2**32 // _tuning.PERIOD, look, unchanged)
    trackers = dict(enumerate(state.trackers)) | dict(zip(tuned, memories, strict=True))
    return state._replace(trackers=tuple(trackers.values()), anchor=anchor)


def _largest(arrays: Sequence[jax.Array]) -> jax.Array:
    return jnp.concatenate([x.astype(jnp.float32) for x in arrays]).max()


def _observe(
    plan: Plan, estimates: Sequence[Estimate], values: Sequence[Any], params: Any
) -> list[Any]:
    """What each marker sees at other parameters, while all give the same ``values``."""

    def handler(
        marker: Marker, value: Any, statistic: Parts, weight: Any, rows: Any
    ) -> Any:
        found = None
        if rows is None:
            seen, weight = jax.tree.map(_axes.replicate, (statistic, weight))
            found = _memory.observation(seen, weight, value)
            value = jnp.split(value, len(statistic), -1)
        return tuple(map(_axes.shaped_like, value, statistic)), found

    blanks = [
        None if e.form.table else _memory.not_run(e.form.kind, e.form.masked, e.arrays)
        for e in estimates
    ]
    return plan.program.probe(handler, values, blanks, params, plan.batch)
