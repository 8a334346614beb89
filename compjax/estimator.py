"""The functional core: a gradient estimator with explicit state."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import lax

from compjax import _dependence, _groups, _rates, _trackers
from compjax._interpreter import Marker, Program
from compjax._rates import Rate
from compjax._statistics import Moments, Parts
from compjax._trackers import Observation, Prior
from compjax.state import (
    CompositionalState,
    find_state,
    register_with_flax,
    replace_state,
)

LossFn = Callable[[Any, Any], Any]

# How many non-finite gradients may be replaced by zeros before they are passed on:
# until the first finite one, and while the cause is an estimate still at 0.
_PATIENCE = 100
_PATIENCE_AT_ZERO = 10_000


class GradientEstimator(NamedTuple):
    """A pair of pure functions.

    Attributes:
        init: ``init(params, example_batch) -> state``. Both arguments may hold
            `jax.ShapeDtypeStruct`s. Later batches may have another size.
        value_and_grad: ``value_and_grad(params, batch, state) -> (value, grads,
            state)``, where ``value`` is the loss, or ``(loss, aux)`` with `has_aux`.
    """

    init: Callable[[Any, Any], CompositionalState]
    value_and_grad: Callable[[Any, Any, Any], tuple[Any, Any, Any]]


def gradient_estimator(
    loss_fn: LossFn,
    *,
    rate: Rate = "auto",
    adjoint_rate: Rate | None = None,
    warmup_steps: int | jax.Array | None = None,
    has_aux: bool = False,
) -> GradientEstimator:
    r"""Estimates the full-data gradient of a loss with markers, from mini-batches.

    For statistics :math:`e_i = E\,h_i` and an objective :math:`E\,F`, the gradient
    is :math:`E[\partial_x F + \sum_i \lambda_i \partial_x h_i]`, where the adjoint
    :math:`\lambda_i` is the expected cotangent :math:`c_i` of :math:`e_i`. Each step
    makes one forward and one backward pass, which update the moving averages

    .. math::

        \hat e_i \leftarrow \hat e_i + a (h_i - \hat e_i), \qquad
        \hat\lambda_i \leftarrow \hat\lambda_i + a (c_i - \hat\lambda_i)

    and use them in place of the batch's own statistics and cotangents.

    Args:
        loss_fn: ``loss_fn(params, batch)``, written as for the whole data set. Both
            arguments are pytrees of arrays.
        rate: The weight :math:`a` of the newest batch: a number in (0, 1], an optax
            schedule, or ``"auto"`` to tune one for each marker. At step k it is never
            below 1/k. At 1, and with no mask, the gradient is `jax.grad`'s.
        adjoint_rate: A separate rate for the adjoints. 1 turns their tracking off.
        warmup_steps: The number of first steps that update the estimates but give a
            zero gradient. By default, the steps until every self-tuning `moments` or
            `standardize` marker has seen 64 values.
        has_aux: Whether ``loss_fn`` returns ``(loss, aux)``.

    Examples:
        >>> def loss(w, x):
        ...     return (compjax.mean(w * x) - 6) ** 2
        >>> estimator = compjax.gradient_estimator(loss)
        >>> state = estimator.init(1.0, jnp.zeros(1))
        >>> for row in jnp.array([[1.0], [2.0], [3.0], [6.0]]):
        ...     value, grads, state = estimator.value_and_grad(1.0, row, state)
        >>> print(state.estimates[0].value, value)
        3.0 9.0

    References:
        Lian and Liu, *Revisit Batch Normalization: New Understanding and Refinement
        via Composition Optimization*, AISTATS 2019.
    """
    if not callable(loss_fn):
        raise TypeError(f"loss_fn must be a function (params, batch), not {loss_fn!r}.")
    _rates.check(rate)
    if adjoint_rate is not None:
        _rates.check(adjoint_rate, "adjoint_rate", auto=False)
    _check_warmup(warmup_steps)

    def rate_of(marker: Marker) -> Rate:
        return rate if marker.tag.rate is None else marker.tag.rate

    def init(params: Any, example_batch: Any) -> CompositionalState:
        register_with_flax()
        program = trace_loss(loss_fn, params, example_batch, has_aux)
        estimates = tuple(map(_groups.blank_estimate, program.markers))
        values = [estimate.parts for estimate in estimates]
        return CompositionalState(
            estimates=estimates,
            trackers=tuple(
                _trackers.init(group.stack(values), group.form.masked)
                for group in _groups.group(estimates)
            ),
            steps=jnp.zeros((), jnp.int32),
            skipped=jnp.zeros((), jnp.int32),
            withheld=jnp.zeros((), jnp.int32),
            started=jnp.zeros((), bool),
        )

    def value_and_grad(params: Any, batch: Any, state: Any) -> tuple[Any, Any, Any]:
        old = find_state(state)
        program = trace_loss(loss_fn, params, batch, has_aux)
        _groups.check_match(program.markers, old.estimates)
        roles = _dependence.roles(program, params, batch)
        rates = [rate_of(marker) for marker in program.markers]
        warmup = warmup_steps
        if warmup is None:
            warmup = _default_warmup(program.markers, roles, rates)
        warming = old.steps < warmup
        value, grads, new = _step(
            program, roles, rates, adjoint_rate, warming, params, batch, old
        )
        silent = warming | (new.withheld > old.withheld)
        grads = jax.tree.map(lambda g: jnp.where(silent, 0, g), grads)
        return value, grads, replace_state(state, new)

    return GradientEstimator(init, value_and_grad)


def trace_loss(loss_fn: LossFn, params: Any, batch: Any, has_aux: bool) -> Program:
    """Traces a loss, and checks what it returns."""
    program = Program(loss_fn, params, batch)
    loss = program.output
    if has_aux:
        if not (isinstance(loss, tuple | list) and len(loss) == 2):
            raise TypeError(
                f"With has_aux=True, loss_fn must return (loss, aux), but got {loss}."
            )
        loss = loss[0]
    if getattr(loss, "shape", None) != () or not jnp.issubdtype(
        loss.dtype, jnp.floating
    ):
        raise TypeError(
            f"The loss must be a real floating-point scalar, but got {loss}. Average "
            "per-example losses with compjax.mean, and pass has_aux=True if loss_fn "
            "returns (loss, aux)."
        )
    return program


def _check_warmup(steps: Any) -> None:
    if steps is None or isinstance(steps, jax.core.Tracer):
        return
    if not hasattr(steps, "__index__") or steps < 0:
        raise ValueError(
            f"warmup_steps must be a whole number, 0 or more, but got {steps!r}."
        )


def _default_warmup(
    markers: Sequence[Marker], roles: Sequence[_dependence.Role], rates: Sequence[Rate]
) -> int:
    """A variance of a few values can be nearly 0, and its gradient then explodes."""
    steps = [
        math.ceil(_rates.ENOUGH_VALUES / max(role.total, 1)) - 1
        for marker, role, rate in zip(markers, roles, rates, strict=True)
        if isinstance(marker.tag.kind, Moments) and _rates.is_auto(rate)
    ]
    return max(steps, default=0)


def _step(
    program: Program,
    roles: Sequence[_dependence.Role],
    rates: Sequence[Rate],
    adjoint_rate: Rate | None,
    warming: jax.Array,
    params: Any,
    batch: Any,
    state: CompositionalState,
) -> tuple[Any, Any, CompositionalState]:
    """Runs the three phases of `_trackers` around one pass through the loss."""
    groups = _groups.group(state.estimates)
    values = [estimate.parts for estimate in state.estimates]

    def fixed(rate: Rate | None, dtype: jnp.dtype) -> jax.Array | None:
        if rate is None or _rates.is_auto(rate):
            return None
        return _rates.at_step(rate, state.steps, dtype)

    plans, priors = [], {}
    for group, tracker in zip(groups, state.trackers, strict=True):
        dtype = tracker.mass.dtype
        rate = fixed(rates[min(group.lanes)], dtype)
        value = group.stack(values)
        prior = _trackers.prepare(tracker, value, rate, fixed(adjoint_rate, dtype))
        plans.append((group, tracker, prior, rate))
        priors.update(group.split(prior))

    # Averaging a cotangent that only depends on estimates would make it lag twice.
    averaged = [
        role.noisy or adjoint_rate is not None or not _rates.is_auto(rate)
        for role, rate in zip(roles, rates, strict=True)
    ]
    ordered = [priors[index] for index in range(len(values))]
    output, grads, seen, cotangents = _differentiate(
        program, roles, averaged, ordered, params, batch
    )

    finite = [jnp.isfinite(g).all() for g in jax.tree.leaves(grads)]
    sound = functools.reduce(jnp.logical_and, finite, jnp.array(True))
    skipped = singular = jnp.array(False)
    estimates, trackers = list(state.estimates), []
    for group, tracker, prior, rate in plans:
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
    return output, grads, state


def _differentiate(
    program: Program,
    roles: Sequence[_dependence.Role],
    averaged: Sequence[bool],
    priors: Sequence[Prior],
    params: Any,
    batch: Any,
) -> tuple[Any, Any, list[Observation], list[Parts]]:
    """Returns the loss's output, its gradient, and what each marker saw both ways."""

    def handler(
        marker: Marker, given: Any, statistic: Parts, weight: jax.Array | None
    ) -> tuple[Parts, Any]:
        (prior, probe), role = given, roles[marker.index]
        like = prior.value[0]

        def rows(x: jax.Array) -> jax.Array:
            return x.reshape(like.shape).astype(like.dtype)

        total = jnp.full((*like.shape[:-1], 1), role.total, like.dtype)
        weight = total if weight is None else rows(weight)
        seen = Observation(tuple(map(rows, statistic)), weight, total)
        estimate, term = _trackers.substitute(
            prior,
            probe,
            seen if role.differentiable else lax.stop_gradient(seen),
            kind=marker.tag.kind,
            masked=marker.tag.masked,
            averaged=averaged[marker.index],
        )
        estimate = tuple(
            part.reshape(marker.local_shape).astype(marker.dtype) for part in estimate
        )
        return estimate, (lax.stop_gradient(seen), term)

    def blank(prior: Prior) -> Any:
        column = prior.rate[..., :1]
        seen = Observation(prior.value, prior.mass, column)
        return optax.tree.zeros_like((seen, column))

    def objective(params: Any, probes: Sequence[Parts]) -> tuple[jax.Array, Any]:
        given = list(zip(priors, probes, strict=True))
        blanks = [blank(prior) for prior in priors]
        output, results = program.run(handler, given, blanks, params, batch)
        loss = jnp.asarray(jax.tree.leaves(output)[0])
        for _, term in results:
            loss += term.sum().astype(loss.dtype)
        return loss, (output, [seen for seen, _ in results])

    probes = [optax.tree.zeros_like(prior.value) for prior in priors]
    gradient = jax.grad(objective, argnums=(0, 1), has_aux=True)
    (grads, cotangents), (output, seen) = gradient(params, probes)
    return output, grads, seen, cotangents
