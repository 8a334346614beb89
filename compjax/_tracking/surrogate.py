"""An ordinary loss, for whatever calls the loss itself."""

from numbers import Real
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from compjax._jaxpr import roles
from compjax._jaxpr.division import StandIns
from compjax._jaxpr.interpreter import Program
from compjax._jaxpr.marker import Marker
from compjax._jaxpr.primitive import Observation, Parts
from compjax._jaxpr.scale import loss_scale
from compjax._markers.kinds import Kind, divide, select, spread
from compjax._tracking.average import Average
from compjax._tracking.estimates import check_match
from compjax._tracking.estimator import LossFn, check_output
from compjax._tracking.start import stand_in
from compjax._tracking.state import find_state
from compjax._tracking.step import probes_for, relative_scale


def surrogate(loss_fn: LossFn, state: Any, *, splits: int | None = None) -> LossFn:
    r"""Returns a loss that is a plain mean over rows, with the estimates held fixed.

    With the state's estimates :math:`\hat e_i` and adjoints :math:`\hat\lambda_i` it
    is :math:`F + \sum_i \hat\lambda_i (h_i - \hat e_i)`, in the notation of
    `gradient_estimator`. Once the state has settled, its value and its gradient average
    to the full-data ones, row by row. Use it for per-example gradients, SAM and line
    searches. It changes no state, so go on taking compjax's step as well. Until that
    step first passes on a gradient, this one's is 0 too.

    Args:
        loss_fn: The state's loss. The result takes and returns what it does.
        state: A `CompositionalState`, or an optax state that holds one.
        splits: For a loss with a masked marker, how many of the batches that the result
            is called on make up one of the step's: 1 for SAM, and the batch size for
            per-example gradients. With ``axis_name``, the step's is all the shards'.

    Examples:
        >>> def loss(w, x):
        ...     return (compjax.mean(w * x) - 6) ** 2
        >>> x = jnp.array([1.0, 2.0, 3.0, 6.0])
        >>> estimator = compjax.gradient_estimator(loss, warmup_steps=0)
        >>> _, grads, state = estimator.value_and_grad(1.0, x, estimator.init(1.0, x))
        >>> each = jax.vmap(jax.grad(compjax.surrogate(loss, state)), (None, 0))
        >>> print(grads, each(1.0, x[:, None]))
        -18.0 [ -6. -12. -18. -36.]
    """
    state = find_state(state)
    if not isinstance(state.steps, jax.core.Tracer) and not jnp.any(state.steps):
        raise ValueError(
            "The state has taken no step, so it has no adjoints to hold. Update it "
            "first, and pass the new state to surrogate."
        )
    if splits is not None and not (isinstance(splits, Real) and splits > 0):
        raise ValueError(f"splits must be a fixed number above 0, but got {splits!r}.")
    for marker in (estimate.marker for estimate in state.estimates):
        _check(marker, splits)

    def loss(params: Any, batch: Any) -> Any:
        program = Program(loss_fn, params, batch)
        check_output(program.output, isinstance(program.output, tuple | list))
        check_match(program.markers, (e.marker for e in state.estimates))
        program.markers = roles.analyse(program, params, batch).markers
        factor = loss_scale(program, params, batch)
        _, scale = relative_scale(factor, jnp.asarray(state.shared.unit), ())
        trackers = [state.estimates[marker.key].tracker for marker in program.markers]
        trackers = lax.stop_gradient(jax.tree.map(jnp.asarray, trackers))
        params = select(state.started, params, lax.stop_gradient(params))

        stand_ins = StandIns()

        def handler(marker: Marker[Kind], given: Any, seen: Any) -> Any:
            tracker, probe = given
            held, result = _hold(marker, tracker, probe, seen, splits or 1)
            if marker.divisor and marker.kind.linear:
                stand_ins.add(held[0], stand_in(tracker.value[0], tracker.counts, True))
            return held, result

        def objective(probes: list[Parts]) -> tuple[jax.Array, Any]:
            given = list(zip(trackers, probes, strict=True))
            output, results = program.run(
                handler, given, params, batch, evaluate=stand_ins
            )
            total = jnp.asarray(jax.tree.leaves(output)[0])
            for term in jax.tree.leaves([terms for terms, _ in results]):
                total += (scale.astype(term.dtype) * term.sum()).astype(total.dtype)
            return total, (output, [departures for _, departures in results])

        probes = probes_for(program.markers)
        if any(map(_keeps_no_adjoint, program.markers)):
            gradient = jax.value_and_grad(objective, has_aux=True)
            (total, (output, departures)), cotangents = gradient(probes)
            for pair in zip(cotangents, departures, strict=True):
                for term in map(jnp.vdot, *pair):  # Its gradient has flowed already.
                    total += lax.stop_gradient(term).astype(total.dtype)
        else:
            total, (output, _) = objective(probes)
        (_, *aux), structure = jax.tree.flatten(output)
        return jax.tree.unflatten(structure, [total, *aux])

    return loss


def _check(marker: Marker[Kind], splits: int | None) -> None:
    if marker.size is not None:
        raise ValueError(
            f"The {marker} has index=, so it pairs rows within a batch, and no mean "
            "over single rows stands for it. Use the gradient of compjax's own step."
        )
    if marker.total is None and splits is None:
        raise ValueError(
            f"The {marker} has a mask, so a batch counts by its share of the values in "
            "a step. Pass splits=1 to call the surrogate on batches like the step's, "
            "or splits=batch_size to call it on single rows."
        )


def _keeps_no_adjoint(marker: Marker[Kind]) -> bool:
    """Whether its adjoint is its cotangent, which then depends on no row."""
    return marker.nested and marker.differentiable and not marker.noisy


def _hold(
    marker: Marker[Kind],
    tracker: Average,
    probe: Parts,
    seen: Observation[jax.Array],
    splits: int,
) -> tuple[Parts, tuple[Parts, Parts]]:
    """What the loss is to use, the adjoint's terms, and else the batch's departures."""
    kind, value = marker.kind, tracker.value
    weight: Any = jnp.ones((), marker.dtype)
    if marker.total is None:
        weight = splits * divide(seen.weight, tracker.counts.mass)
    own = kind.linearize(select(seen.weight > 0, seen.statistic, value), value)
    pairs = zip(own, kind.linearize(value, value), strict=True)
    departures = tuple(spread(weight, a) * (a - b) for a, b in pairs)
    if _keeps_no_adjoint(marker):
        flows = zip(value, probe, departures, strict=True)
        given = tuple(v + p + (d - lax.stop_gradient(d)) for v, p, d in flows)
        return given, ((), departures)
    if kind.linear and not marker.nested:  # The loss is affine in it.
        return (value[0] + departures[0],), ((), ())
    if not marker.differentiable:
        return value, ((), ())
    terms = zip(tracker.adjoint, kind.per_unit(value), departures, strict=True)
    return value, (tuple(jnp.sum(a * unit * d) for a, unit, d in terms), ())
