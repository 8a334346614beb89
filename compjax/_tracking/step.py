"""One step: a pass through the loss and back, with an estimate for each marker."""

import functools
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
from compjax._jaxpr.scale import loss_scale, uses_float16
from compjax._jaxpr.steering import anywhere, zeroed
from compjax._markers.kinds import Kind, select, where
from compjax._markers.rates import Rate, at_step
from compjax._tracking import rate as tuning
from compjax._tracking import start
from compjax._tracking.packing import pack
from compjax._tracking.state import CompositionalState, Shared, count, in_key_order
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
    markers, shared, steps = program.markers, old.shared, old.steps
    trackers = [old.estimates[marker.key].tracker for marker in markers]
    rates = _rates(markers, settings, steps, shared.tuner.current_rate)
    factor = loss_scale(program, params, batch)
    unit, scale = relative_scale(factor, shared.unit, settings.axes)

    output, grads, reports, cotangents = _differentiate(
        program, trackers, rates, scale, settings.axes, params, batch
    )

    waiting, withhold = _silence(markers, reports, cotangents, settings, old)
    grads = zeroed(waiting | withhold, grads)
    failed = anywhere([report.failed for report in reports])
    overflowed = _overflowed(program, factor is not None, output, grads, failed)
    if overflowed is not np.False_:
        reports = [r._replace(accepted=r.accepted & ~overflowed) for r in reports]

    found = zip(markers, trackers, reports, cotangents, strict=True)
    updated = {m.key: _update(m, t, r, c, scale, waiting) for m, t, r, c in found}
    tuner = _tune(shared.tuner, markers, rates, reports)
    last_rates = _last_rates(markers, rates, tuner)
    resumed = anywhere([r.resumed for r in reports if r.resumed is not None])
    age = where(resumed, np.float32(start.ENOUGH), np.float32(0))
    tuner = tuning.at_slowest(tuner, (waiting | resumed) & ~old.started, age)
    passed = ~(waiting | withhold | overflowed)
    new = old._replace(
        estimates=old.estimates.with_trackers(updated),
        packed=pack(select(overflowed, shared, Shared(tuner, last_rates, unit))),
        counters=count(old.counters, failed | overflowed, withhold, passed),
    )
    return output, grads, new


def _rates(
    markers: Sequence[Marker[Kind]], settings: Settings, steps: Any, tuned: jax.Array
) -> list[Rates]:
    """Each marker's rates. Those that follow the transformation's are found once."""

    def find(rate: Rate, dtype: Any) -> Rates:
        fixed, adjoint = at_step(rate, steps), at_step(settings.adjoint_rate, steps)
        averaging: Any = True
        if fixed is not None:
            averaging = at_step(rate, optax.safe_increment(steps)) != 1
        own, fixed, adjoint = optax.tree.cast((tuned, fixed, adjoint), dtype)
        return Rates(own, fixed, adjoint, averaging)

    common = functools.cache(functools.partial(find, settings.rate))
    return [
        common(m.dtype) if m.rate is None else find(m.rate, m.dtype) for m in markers
    ]


def relative_scale(factor: jax.Array | None, unit: jax.Array, names: axes.Names) -> Any:
    """The loss's first scale, and this step's as a multiple of it."""
    if factor is None:
        return jnp.where(unit == 0, 1, unit), 1 / jnp.where(unit == 0, 1, unit)
    factor = axes.common(lax.stop_gradient(factor), names, otherwise=1)
    unit = jnp.where((unit == 0) & jnp.isfinite(factor), factor, unit)
    return unit, factor / jnp.where(unit == 0, 1, unit)


def probes_for(markers: Sequence[Marker[Kind]]) -> list[Any]:
    """Zeros to add to each estimate. Their gradients are the cotangents."""
    return [tuple(np.zeros(m.loops + x, m.dtype) for x in m.parts) for m in markers]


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
        if terms := jax.tree.leaves([report.memory for report in reports]):
            memory = sum((x.sum() if x.ndim else x for x in terms[1:]), terms[0].sum())
            total += (scale.astype(memory.dtype) * memory).astype(loss.dtype)
        return total, (loss, aux, reports)

    gradient = jax.grad(objective, argnums=(0, 1), has_aux=True)
    derivatives, (loss, aux, reports) = gradient(params, probes_for(program.markers))
    loss, (grads, cotangents) = axes.average((loss, derivatives), axes.unchecked(names))
    for report, cotangent in zip(reports, cotangents, strict=True):
        if report.lead:  # The loss is affine in it: this is its value at the estimate.
            loss += jnp.vdot(cotangent[0], report.lead[0]).astype(loss.dtype)
    output = jax.tree.unflatten(jax.tree.structure(program.output), [loss, *aux])
    return output, grads, reports, cotangents


def _silence(
    markers: Sequence[Marker[Kind]],
    reports: Sequence[Report],
    cotangents: Sequence[Parts],
    settings: Settings,
    old: CompositionalState,
) -> tuple[Any, Any]:
    """Whether the estimates are still awaited, and whether to withhold the gradient."""
    automatic = settings.warmup_steps is None
    if settings.warmup_steps is None:
        waiting = anywhere([r.too_few for r in reports if r.too_few is not None])
    else:
        waiting = old.steps < settings.warmup_steps
    # The wait covers a normalisation. So no layer's update awaits the whole pass back.
    poles = [
        start.singular(report.zeros, cotangent)
        for marker, report, cotangent in zip(markers, reports, cotangents, strict=True)
        if report.zeros and not (marker.smooth and automatic)
    ]
    if not poles:
        return waiting, np.False_
    return waiting, anywhere(poles) & ~waiting & (old.withheld < start.PATIENCE)


def _overflowed(
    program: Program, scaled: bool, output: Any, grads: Any, failed: Any
) -> Any:
    """Whether the step is void. Only a loss that may overflow pays for the check."""
    results = [jax.tree.leaves(output)[0], *jax.tree.leaves(grads)]
    if uses_float16(program.jaxpr):
        return anywhere([failed, *(~jnp.isfinite(x) for x in results[1:])])
    # A NaN alone may come at every step, for `optax.zero_nans` to remove.
    return anywhere([jnp.isinf(x) for x in results]) if scaled else np.False_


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
    return tuning.update(tuner, jnp.concatenate(rows))


def _last_rates(
    markers: Sequence[Marker[Kind]], rates: Sequence[Rates], tuner: tuning.Tuner
) -> jax.Array:
    fixed = [rates[m.index].fixed for m in in_key_order(markers)] or [None]
    if all(x is None for x in fixed):
        return jnp.broadcast_to(tuner.current_rate, len(fixed))
    return jnp.array([tuner.current_rate if x is None else x for x in fixed], "float32")
