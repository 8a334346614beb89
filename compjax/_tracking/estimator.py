"""The functional core: a gradient estimator with explicit state."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from compjax._jaxpr import axes, roles
from compjax._jaxpr.interpreter import Program
from compjax._jaxpr.marker import Marker
from compjax._mark.marked import Marked
from compjax._markers import rates
from compjax._markers.rates import Rate
from compjax._rows.check import examine
from compjax._tracking.estimates import check_match
from compjax._tracking.state import (
    CompositionalState,
    find_state,
    init_state,
    replace_state,
)
from compjax._tracking.step import Settings, step

type LossFn = Callable[[Any, Any], Any]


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
            schedule, or ``"auto"``, which tunes one rate for the loss and follows the
            stream. For data that comes in order, pass ``1 / steps_per_cycle``. At step
            k it is never below 1/k. At 1 the gradient is `jax.grad`'s.
        adjoint_rate: A separate rate for the adjoints. 1 turns their tracking off.
        warmup_steps: The number of first steps that update the estimates but give a
            zero gradient. By default, at any rate below 1, the steps until each
            estimate that the gradient needs has had 64 values, and at most 63.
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
    rates.check(rate)
    if adjoint_rate is not None:
        rates.check(adjoint_rate, "adjoint_rate", auto=False)
    _check_warmup(warmup_steps)
    names = axes.names(axis_name)
    settings = Settings(rate, adjoint_rate, warmup_steps, names)

    def init(params: Any, example_batch: Any) -> CompositionalState:
        return start(loss_fn, params, example_batch, has_aux, names)[0]

    def value_and_grad(params: Any, batch: Any, state: Any) -> tuple[Any, Any, Any]:
        old = find_state(state)
        check_params(params)
        axes.unchecked(names)  # Raises if an axis is not bound.
        with axes.split_over(names):
            program = trace_loss(loss_fn, params, batch, has_aux)
        check_match(program.markers, (e.marker for e in old.estimates))
        _check_pooled(program.markers, names)
        program.markers = roles.analyse(program, params, batch).markers
        value, grads, new = step(program, settings, params, batch, old)
        return value, grads, replace_state(state, new)

    return GradientEstimator(init, value_and_grad)


def start(
    loss_fn: LossFn, params: Any, batch: Any, has_aux: bool, names: axes.Names
) -> tuple[CompositionalState, Any]:
    """Checks a loss, and returns its first state and the shapes of its output."""
    check_params(params)
    program = trace_loss(loss_fn, params, batch, has_aux, names)
    state = init_state(program.markers)
    if not isinstance(loss_fn, Marked):  # That has examined itself.
        examine(loss_fn, program, params, batch, names).require()
    return state, program.output


def check_params(params: Any) -> None:
    """Raises unless every leaf of the parameters has a gradient."""
    for path, leaf in jax.tree.leaves_with_path(params):
        if not jnp.issubdtype(dtype := jax.typeof(leaf).dtype, jnp.inexact):
            raise TypeError(
                f"params{jax.tree_util.keystr(path)} has type {dtype}, and so no "
                "gradient. Split it off, as with eqx.partition(model, "
                "eqx.is_inexact_array) or nnx.split(model, nnx.Param, ...), and pass "
                "it in the batch or close over it. To train it, make it a float."
            )


def trace_loss(
    loss_fn: LossFn, params: Any, batch: Any, has_aux: bool, names: axes.Names = ()
) -> Program:
    """Traces a loss with the named axes at size 1, and checks what it returns."""
    program = Program(loss_fn, params, batch, axes=names)
    check_output(program.output, has_aux)
    return program


def check_output(loss: Any, has_aux: bool) -> None:
    """Raises unless these are the shapes of a loss, or of ``(loss, aux)``."""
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


def _check_pooled(markers: Sequence[Marker], names: axes.Names) -> None:
    for marker in markers:
        if not set(names) <= set(marker.axis_names):
            raise ValueError(
                f"The {marker} is not pooled over all of {names}, so each shard would "
                "have its own estimate. Remove the layer's axis_index_groups."
            )


def _check_warmup(steps: Any) -> None:
    if steps is None or isinstance(steps, jax.core.Tracer):
        return
    if not hasattr(steps, "__index__") or steps < 0:
        raise ValueError(
            f"warmup_steps must be a whole number, 0 or more, but got {steps!r}."
        )
