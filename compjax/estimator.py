"""The functional core: a gradient estimator with explicit state."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from compjax import (
    _axes,
    _dependence,
    _groups,
    _matching,
    _rates,
    _review,
    _step,
    _tables,
)
from compjax._interpreter import Marker, Program
from compjax._plan import Plan
from compjax._rates import Rate
from compjax.state import (
    CompositionalState,
    find_state,
    register_with_flax,
    replace_state,
)

LossFn = Callable[[Any, Any], Any]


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
    axis_name: Hashable | None = None,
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
            `standardize` marker has selected 64 values, and at most 63.
        has_aux: Whether ``loss_fn`` returns ``(loss, aux)``.
        axis_name: A `shard_map`, `pmap` or `vmap` axis around the step, or a tuple of
            them, over which the batch is split. Markers pool over it, and the loss,
            the gradient and the state come back replicated. ``aux`` is each shard's.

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
    axes = _axes.names(axis_name)

    def rate_of(marker: Marker) -> Rate:
        return rate if marker.tag.rate is None else marker.tag.rate

    def init(params: Any, example_batch: Any) -> CompositionalState:
        register_with_flax()
        program = trace_loss(loss_fn, params, example_batch, has_aux, axes)
        estimates = tuple(map(_matching.blank_estimate, program.markers))
        return CompositionalState(
            estimates=estimates,
            trackers=tuple(
                g.layout.blank(sum(g.lengths), estimates[min(g.lanes)].dtype)
                for g in _groups.group(estimates)
            ),
            tables=tuple(
                _tables.init(e.parts[0], len(e.form.lanes))
                for e in estimates
                if e.form.table
            ),
            anchor=_review.first_anchor(params),
            steps=jnp.zeros((), jnp.int32),
            skipped=jnp.zeros((), jnp.int32),
            withheld=jnp.zeros((), jnp.int32),
            started=jnp.zeros((), bool),
        )

    def value_and_grad(params: Any, batch: Any, state: Any) -> tuple[Any, Any, Any]:
        old = find_state(state)
        _axes.unchecked(axes)  # Raises if an axis is not bound.
        with _axes.split_over(axes):
            program = trace_loss(loss_fn, params, batch, has_aux)
        _matching.check_match(program.markers, old.estimates)
        _check_pooled(program.markers, axes)
        roles = _dependence.analyse(program, params, batch).roles
        rates = [rate_of(marker) for marker in program.markers]
        plan = Plan(
            program, params, batch, roles, rates, adjoint_rate, warmup_steps, axes
        )
        value, grads, new = _step.step(plan, old)
        return value, grads, replace_state(state, new)

    return GradientEstimator(init, value_and_grad)


def trace_loss(
    loss_fn: LossFn, params: Any, batch: Any, has_aux: bool, bind: _axes.Names = ()
) -> Program:
    """Traces a loss with the axes ``bind`` at size 1, and checks what it returns."""
    program = Program(loss_fn, params, batch, bind=bind)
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


def _check_pooled(markers: Sequence[Marker], axes: _axes.Names) -> None:
    for marker in markers:
        if not set(axes) <= set(marker.tag.axis_names):
            raise ValueError(
                f"The {marker} is not pooled over all of {axes}, so each shard would "
                "have its own estimate. Remove the layer's axis_index_groups."
            )


def _check_warmup(steps: Any) -> None:
    if steps is None or isinstance(steps, jax.core.Tracer):
        return
    if not hasattr(steps, "__index__") or steps < 0:
        raise ValueError(
            f"warmup_steps must be a whole number, 0 or more, but got {steps!r}."
        )
