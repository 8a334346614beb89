"""One step: a pass through the loss and back, with an estimate for each marker."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax

from compjax._jaxpr import axes
from compjax._jaxpr.division import StandIns
from compjax._jaxpr.interpreter import Program
from compjax._jaxpr.marker import Marker
from compjax._jaxpr.primitive import Observation, Parts
from compjax._jaxpr.scale import loss_scale
from compjax._markers.kinds import Kind, all_finite, select
from compjax._markers.rates import Rate, at_step
from compjax._tracking import rate as tuning
from compjax._tracking import start
from compjax._tracking.state import CompositionalState, in_key_order
from compjax._tracking.tracker import Rates, Report, Tracker


class Settings(NamedTuple):
    """The options of `gradient_estimator`."""

    rate: Rate
    adjoint_rate: Rate | None
    warmup_steps: int | jax.Array | None
    axes: axes.Names


def step(
    program: Program,
    settings: Settings,
    params: Any,
    batch: Any,
    old: CompositionalState,
) -> tuple[Any, Any, CompositionalState]:
    """Returns the loss's output, the gradient estimate and the new state."""
    markers = program.markers
    trackers = [old.estimates[marker.key].tracker for marker in markers]
    rates = [_rates(marker, settings, old) for marker in markers]
    unit, scale = _scale(loss_scale(program, params, batch), old.unit, settings.axes)

    output, grads, reports, cotangents = _differentiate(
        program, trackers, rates, scale, settings.axes, params, batch
    )

    steps = list(zip(markers, trackers, reports, cotangents, strict=True))
    waiting = start.anywhere(
        [r.too_few for m, _, r, _ in steps if m.nested and r.zeros]
    )
    if settings.warmup_steps is not None:
        waiting = old.steps < settings.warmup_steps
    poles = [
        start.singular(r.zeros, c) for m, _, r, c in steps if m.trained and r.zeros
    ]
    withhold = start.anywhere(poles) & ~waiting & (old.withheld < start.PATIENCE)
    silent = waiting | withhold

    updated = {m.key: _update(m, t, r, c, scale, waiting) for m, t, r, c in steps}
    tuner = _tune(old.tuner, markers, rates, reports)
    new = old._replace(
        estimates=old.estimates.with_trackers(updated),
        tuner=select(waiting & ~old.started, tuning.at_slowest(tuner), tuner),
        last_rates=_last_rates(markers, rates, tuner),
        unit=unit,
        steps=optax.safe_increment(old.steps),
        skipped=_count(old.skipped, start.anywhere([r.failed for r in reports])),
        withheld=_count(old.withheld, withhold),
        started=old.started | ~silent,
    )
    return output, jax.tree.map(lambda g: jnp.where(silent, 0, g), grads), new


def _rates(
    marker: Marker[Kind], settings: Settings, state: CompositionalState
) -> Rates:
    rate = settings.rate if marker.rate is None else marker.rate
    fixed, coming = (at_step(rate, k) for k in (state.steps, _count(state.steps, True)))
    adjoint = at_step(settings.adjoint_rate, state.steps)
    tuned, fixed, adjoint = optax.tree.cast(
        (state.tuner.current_rate, fixed, adjoint), marker.dtype
    )
    return Rates(tuned, fixed, adjoint, averaging=coming is None or coming < 1)


def _scale(factor: jax.Array | None, unit: jax.Array, names: axes.Names) -> Any:
    """The loss's first scale, and this step's as a multiple of it."""
    if factor is None:
        return jnp.where(unit == 0, 1, unit), 1 / jnp.where(unit == 0, 1, unit)
    factor = axes.common(lax.stop_gradient(factor), names, otherwise=1)
    unit = jnp.where((unit == 0) & jnp.isfinite(factor), factor, unit)
    return unit, factor / jnp.where(unit == 0, 1, unit)


def _differentiate(
    program: Program,
    trackers: Sequence[Tracker],
    rates: Sequence[Rates],
    scale: jax.Array,
    names: axes.Names,
    params: Any,
    batch: Any,
) -> tuple[Any, Any, list[Report], list[Parts]]:
    """The loss's output and gradient, and each marker's report and cotangent."""
    stand_ins = StandIns()

    def handler(marker: Marker[Kind], given: Any, seen: Observation[jax.Array]) -> Any:
        (tracker, probe), own = given, rates[marker.index]
        seen = seen if marker.differentiable else lax.stop_gradient(seen)
        estimate, stand_in, report = tracker.observe(
            marker.anonymous(), own, seen, probe
        )
        if stand_in:
            stand_ins.add(estimate[0], stand_in[0])
        return estimate, report

    def objective(params: Any, probes: list[Parts]) -> tuple[jax.Array, Any]:
        given = list(zip(trackers, probes, strict=True))
        output, reports = program.run(handler, given, params, batch, evaluate=stand_ins)
        loss, *aux = jax.tree.leaves(output)
        total = loss = axes.average_varying(jnp.asarray(loss), names)
        for memory in jax.tree.leaves([report.memory for report in reports]):
            total += (scale.astype(memory.dtype) * memory.sum()).astype(loss.dtype)
        return total, (loss, aux, reports)

    probes = [
        tuple(np.zeros(m.loops + part, m.dtype) for part in m.parts)
        for m in program.markers
    ]
    gradient = jax.grad(objective, argnums=(0, 1), has_aux=True)
    derivatives, (loss, aux, reports) = gradient(params, probes)
    loss, (grads, cotangents) = axes.average((loss, derivatives), axes.unchecked(names))
    for report, cotangent in zip(reports, cotangents, strict=True):
        if (
            report.lead
        ):  # The loss is affine in it, so this is its value at the estimate.
            loss += jnp.vdot(cotangent[0], report.lead[0]).astype(loss.dtype)
    output = jax.tree.unflatten(jax.tree.structure(program.output), [loss, *aux])
    return output, grads, reports, cotangents


def _update(
    marker: Marker[Kind],
    tracker: Tracker,
    report: Report,
    cotangent: Parts,
    scale: jax.Array,
    waiting: jax.Array,
) -> Tracker:
    def update(tracker: Tracker, report: Report, cotangent: Parts) -> Tracker:
        return tracker.update(marker.anonymous(), report, cotangent, waiting)

    for _ in marker.loops:
        update = jax.vmap(update)
    return update(tracker, report, tuple(c / scale.astype(c.dtype) for c in cotangent))


def _tune(
    tuner: tuning.Tuner,
    markers: Sequence[Marker[Kind]],
    rates: Sequence[Rates],
    reports: Sequence[Report],
) -> tuning.Tuner:
    """The self-tuning markers vote: those that the gradient needs, if there are any."""
    tuned = [m for m in markers if m.size is None and rates[m.index].fixed is None]
    voters = {m.index for m in [m for m in tuned if m.nested] or tuned}
    if not voters:
        return tuner
    rows = [
        jnp.reshape(reports[m.index].innovations, (-1, tuning.ENTRIES))
        if m.index in voters
        else np.zeros((math.prod(m.loops), tuning.ENTRIES), np.float32)
        for m in in_key_order(markers)
    ]
    innovations = jnp.concatenate(rows)
    return select(all_finite(innovations), tuning.update(tuner, innovations), tuner)


def _last_rates(
    markers: Sequence[Marker[Kind]], rates: Sequence[Rates], tuner: tuning.Tuner
) -> jax.Array:
    fixed = [rates[m.index].fixed for m in in_key_order(markers)] or [None]
    return jnp.array([tuner.current_rate if x is None else x for x in fixed], "float32")


def _count(counter: jax.Array, condition: Any) -> jax.Array:
    """Adds 1 to an int32 counter where ``condition`` holds, without overflow."""
    return jnp.where(condition, optax.safe_increment(counter), counter)
