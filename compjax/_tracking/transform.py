"""The optax transformations."""

from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp
import optax

from compjax._jaxpr import axes
from compjax._markers.rates import Rate
from compjax._tracking.estimator import LossFn, gradient_estimator, start
from compjax._tracking.state import CompositionalState


def compositional_grad(
    loss_fn: LossFn,
    example_batch: Any,
    *,
    rate: Rate = "auto",
    adjoint_rate: Rate | None = None,
    warmup_steps: int | jax.Array | None = None,
    has_aux: bool = False,
    axis_name: Hashable | None = None,
) -> optax.GradientTransformationExtraArgs:
    """Computes the gradient of a loss with markers, at the head of an optax chain.

    ``update(None, state, params, batch=batch)`` returns an estimate of the full-data
    gradient, for the rest of the chain to turn into a step. The state keeps the last
    ``loss`` and ``aux``. `gradient_estimator` describes the method and the options.

    Args:
        loss_fn: ``loss_fn(params, batch)``, written as for the whole data set.
        example_batch: A batch, or its `jax.ShapeDtypeStruct`s. It fixes the shapes of
            the estimates only, so later batches may have another size.

    Examples:
        >>> def loss(w, x):
        ...     return (compjax.mean(w * x) - 6) ** 2
        >>> rows = jnp.array([[1.0], [2.0], [3.0], [6.0]])
        >>> tx = optax.chain(compjax.compositional_grad(loss, rows[0]), optax.sgd(1e-3))
        >>> @jax.jit
        ... def step(w, state, batch):
        ...     updates, state = tx.update(None, state, w, batch=batch)
        ...     return optax.apply_updates(w, updates), state
        >>> w, state = 1.0, tx.init(1.0)
        >>> for k in range(4000):
        ...     w, state = step(w, state, rows[k % 4])
        >>> print(f"{w:.1f}")  # Plain SGD on single rows goes to 1.44.
        2.0
    """
    estimator = gradient_estimator(
        loss_fn,
        rate=rate,
        adjoint_rate=adjoint_rate,
        warmup_steps=warmup_steps,
        has_aux=has_aux,
        axis_name=axis_name,
    )

    def record(state: CompositionalState, value: Any) -> CompositionalState:
        # Dropping weak types keeps the state's types the same at every step.
        value = jax.tree.map(lambda x: jnp.asarray(x, jnp.asarray(x).dtype), value)
        loss, aux = value if has_aux else (value, None)
        return state._replace(loss=loss, aux=aux)

    structures: set[Any] = set()  # Of the states so far, for `optax.tree_map_params`.

    def init(params: Any) -> CompositionalState:
        if _is_placeholder(params):
            return _outline(structures)
        names = axes.names(axis_name)
        state, shapes = start(loss_fn, _fast(params), example_batch, has_aux, names)
        zeros = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), shapes)
        structures.add(jax.tree.structure(state := record(state, zeros)))
        return state

    def update(
        updates: Any, state: Any, params: Any = None, **extra_args: Any
    ) -> tuple[Any, CompositionalState]:
        if jax.tree.leaves(updates):
            raise ValueError(
                "compositional_grad computes the gradient itself, but was given "
                "updates. Call tx.update(None, state, params, batch=batch), and put it "
                "first, outside any wrapper: optax.chain(compositional_grad(...), "
                "optax.MultiSteps(optax.adam(...), k))."
            )
        if params is None:
            raise ValueError(
                "compositional_grad needs `params` to evaluate the loss. Call "
                "tx.update(None, state, params, batch=batch)."
            )
        if "batch" not in extra_args:
            raise ValueError(
                "compositional_grad needs `batch=` to evaluate the loss. Call "
                "tx.update(None, state, params, batch=batch). Where keywords are not "
                "passed on, as in TrainState, use compjax.gradient_estimator."
            )
        value, grads, state = estimator.value_and_grad(
            _fast(params), extra_args["batch"], state
        )
        return grads, record(state, value)

    return optax.GradientTransformationExtraArgs(init, update)


def _is_placeholder(params: Any) -> bool:
    """Whether ``params`` is the leafless stand-in of `optax.tree_map_params`."""
    return not jax.tree.leaves(params) and not isinstance(params, dict | list | tuple)


def _outline(structures: set[Any]) -> CompositionalState:
    """The state's structure, or a prefix of it, as no loss can trace a stand-in."""
    if len(structures) != 1:
        return CompositionalState._make(0 for _ in CompositionalState._fields)
    (structure,) = structures
    return structure.unflatten([0] * structure.num_leaves)


def _fast(params: Any) -> Any:
    """The parameters at which the gradient is taken."""
    return params.fast if isinstance(params, optax.LookaheadParams) else params


def mcsgd(
    loss_fn: LossFn,
    example_batch: Any,
    learning_rate: float | jax.Array,
    *,
    step_exponent: float = 4 / 5,
    rate_exponent: float = 8 / 15,
) -> optax.GradientTransformationExtraArgs:
    r"""Multilayer compositional SGD (Lian and Liu, 2019), as a complete optimiser.

    Step :math:`k = 0, 1, \dots` has the size :math:`\eta (k + 2)^{-\gamma}` and the
    rate :math:`(k + 1)^{-a}`. These schedules come with a proof of convergence;
    `compositional_grad` with Adam is usually faster.

    Args:
        loss_fn: ``loss_fn(params, batch)``, written as for the whole data set.
        example_batch: A batch, or its `jax.ShapeDtypeStruct`s.
        learning_rate: :math:`\eta`.
        step_exponent: :math:`\gamma`, at most 1.
        rate_exponent: :math:`a`, with :math:`1/2 < a < 2 \gamma - 1`.
    """
    if not all(isinstance(x, int | float) for x in (step_exponent, rate_exponent)):
        raise TypeError(
            "The exponents must be Python numbers. With optax.inject_hyperparams, "
            "list them in static_args."
        )
    # The margin refuses a boundary such as (4/5, 3/5), however it was rounded.
    if not (
        step_exponent <= 1 and 1 / 2 < rate_exponent < 2 * step_exponent - 1 - 1e-9
    ):
        raise ValueError(
            "Convergence is proven only for step_exponent <= 1 and 1/2 < rate_exponent "
            f"< 2 * step_exponent - 1, but got step_exponent={step_exponent} and "
            f"rate_exponent={rate_exponent}. For other schedules, chain "
            "compositional_grad(rate=schedule) with optax.sgd."
        )
    if callable(learning_rate):
        raise TypeError(
            "mcsgd has its own schedule, so learning_rate must be a number. For "
            "another schedule, chain compositional_grad with optax.sgd."
        )

    def decay(offset: int, exponent: float) -> optax.Schedule:
        return lambda step: (jnp.asarray(step, float) + offset) ** -exponent

    return optax.chain(
        compositional_grad(
            loss_fn, example_batch, rate=decay(1, rate_exponent), warmup_steps=0
        ),
        optax.scale_by_schedule(decay(2, step_exponent)),
        optax.scale_by_learning_rate(learning_rate),
    )
