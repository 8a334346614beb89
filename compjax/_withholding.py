"""Decides which gradients are ruined by estimates that have yet to settle."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from compjax import _anchor, _axes, _control
from compjax._groups import Stepped
from compjax._plan import Plan
from compjax._statistics import Mean
from compjax._trackers import SINGULAR, STEEP
from compjax.state import CompositionalState

# How many gradients may be replaced by zeros before they are passed on: until the
# first finite one, and while the cause is an estimate of 0.
_PATIENCE = 100
_PATIENCE_AT_ZERO = 10_000

_LARGE = 100.0


def withhold(
    plan: Plan,
    state: CompositionalState,
    groups: Sequence[Stepped],
    loss: jax.Array,
    grads: Any,
    status: jax.Array,
) -> jax.Array:
    """Whether to replace the gradient by zeros. After the start it is seldom read."""
    singular = status == SINGULAR
    patience = jnp.where(state.started, 0, _PATIENCE)
    patience = jnp.where(singular, _PATIENCE_AT_ZERO, patience)

    def ruined() -> jax.Array:
        limit = jnp.where(singular, _limit(plan, state, groups, loss), jnp.inf)
        found = ~(jnp.abs(_anchor.sketch(grads)) < limit).all()
        return _axes.anywhere(found, plan.axes)

    return _control.when(state.withheld < patience, ruined, jnp.array(False))


def _limit(
    plan: Plan, state: CompositionalState, groups: Sequence[Stepped], loss: jax.Array
) -> jax.Array:
    """The largest sound gradient, when the loss is steep at an estimate of 0.

    It is finite only where that is evidently a denominator beside an epsilon. An
    estimate may also be 0 because the parameters are, and need a gradient to move.
    """
    size = jnp.abs(loss).astype(jnp.float32)
    of_data = [not role.trained for role in plan.roles]
    poles, unseen = [], []
    for stepped in groups:
        zero, slope = stepped.after[-1] == 0, stepped.cotangent[-1].astype(size.dtype)
        poles.append((zero & (jnp.abs(slope) > STEEP * size)).any())
        if type(stepped.group.layout.kind) is Mean:
            unseen.append((zero & stepped.group.column(of_data)).any())
    # If the numerator starts at 0 as well, then only the gradient shows it.
    hidden = jnp.array([False, *unseen]).any() & ~state.started
    limit = jnp.where(hidden, 10 * _LARGE * jnp.maximum(size, 1), jnp.inf)
    return jnp.where(jnp.array([False, *poles]).any() & (size > _LARGE), _LARGE, limit)
