"""The pass through the loss and back, with an estimate in place of each marker."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax

from compjax import _axes, _memory, _rates, _tables, _trackers
from compjax._interpreter import Marker
from compjax._plan import Plan
from compjax._statistics import Parts
from compjax._tables import Table
from compjax.state import Estimate


def differentiate(
    plan: Plan,
    estimates: Sequence[Estimate],
    priors: dict[int, _trackers.Prior],
    tables: dict[int, Table],
) -> tuple[Any, Any, list[Any], dict[int, Parts]]:
    """Returns the loss's output, its gradient, and what each marker saw both ways."""

    def handler(
        marker: Marker, given: Any, statistic: Parts, weight: Any, rows: Any
    ) -> Any:
        seen = jax.tree.map(_axes.replicate, (statistic, weight, rows))
        if not plan.roles[marker.index].differentiable:
            seen = lax.stop_gradient(seen)
        track = _track_statistic if rows is None else _track_rows
        estimate, *result = track(plan, marker, given, *seen)
        return tuple(map(_axes.shaped_like, estimate, statistic)), tuple(result)

    def blank(marker: Marker, e: Estimate) -> Any:
        if e.form.table:
            rows = marker.local_shape[0]
            return _tables.no_visit(e.arrays, len(marker.loops), rows), None
        term = np.zeros(marker.loops, e.dtype)
        return _memory.not_run(e.form.kind, e.form.masked, e.arrays), term

    def objective(params: Any, probes: dict[int, Parts]) -> tuple[jax.Array, Any]:
        given = [
            (e.arrays, tables.get(i) or (priors[i], probes[i]))
            for i, e in enumerate(estimates)
        ]
        blanks = list(map(blank, plan.program.markers, estimates))
        output, results = plan.program.run(handler, given, blanks, params, plan.batch)
        leaves = jax.tree.leaves(output)
        total = loss = _axes.average_varying(jnp.asarray(leaves[0]), plan.axes)
        for term in jax.tree.leaves([term for _, term in results]):
            total += term.sum().astype(loss.dtype)
        return total, (loss, leaves[1:], [seen for seen, _ in results])

    probes = {
        i: _memory.zero_parts(e.form.kind, e.arrays)
        for i, e in enumerate(estimates)
        if i not in tables
    }
    gradient = jax.grad(objective, argnums=(0, 1), has_aux=True)
    derivatives, (loss, aux, seen) = gradient(plan.params, probes)
    loss, (grads, cotangents) = _axes.average(
        (loss, derivatives), _axes.unchecked(plan.axes)
    )
    output = jax.tree.unflatten(jax.tree.structure(plan.program.output), [loss, *aux])
    return output, grads, seen, cotangents


def _track_statistic(
    plan: Plan,
    marker: Marker,
    given: Any,
    statistic: Parts,
    weight: Any,
    rows: Any,
) -> tuple[Parts, Any, Any]:
    """An ordinary marker's estimate, its observation, and its term of the loss."""
    old, (prior, probe) = given
    role, rate = plan.roles[marker.index], plan.rates[marker.index]
    # Averaging a cotangent that only depends on estimates would make it lag twice.
    automatic = _rates.is_auto(rate) and plan.adjoint_rate is None
    return _trackers.substitute(
        prior,
        old,
        probe,
        statistic,
        weight,
        total=role.total,
        kind=marker.tag.kind,
        averaged=role.noisy or not automatic,
    )


def _track_rows(
    plan: Plan,
    marker: Marker,
    given: Any,
    statistic: Parts,
    weight: Any,
    rows: Any,
) -> tuple[Parts, Any, Any]:
    """The same for a table, which has a `Visit` and no term."""
    value, table = given
    if weight is None:
        weight = jnp.full(marker.local_shape, plan.roles[marker.index].total)
    statistic, weight, noise = optax.tree.cast(
        (statistic, weight, rows.noise), table.memory.dtype
    )
    estimate, visit = _tables.substitute(
        table, value, statistic, weight, noise, rows.ids, kind=marker.tag.kind
    )
    return estimate, lax.stop_gradient(visit), None
