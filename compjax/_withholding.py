"""Decides which gradients are ruined by estimates that have yet to settle."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from compjax import _anchor, _axes, _control
from compjax._groups import Stepped
from compjax._plan import Plan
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
        size = jnp.abs(_anchor.sketch(grads))
        at_pole = singular & _divides_by_zero(plan, groups, loss)
        # In 0 / epsilon the cotangent is as steep, but the gradient does no harm.
        found = ~(size < jnp.where(at_pole, _LARGE, jnp.inf).astype(size.dtype)).all()
        return _axes.anywhere(found, plan.axes)

    return _control.when(state.withheld < patience, ruined, jnp.array(False))


def _divides_by_zero(plan: Plan, groups: Sequence[Stepped], loss: jax.Array) -> Any:
    """Whether an estimate of 0 is a denominator that only an epsilon keeps finite.

    It may instead be 0 because the parameters start at 0, and then only a gradient can
    move it. So either no parameter affects it, or the loss is huge and far steeper yet.
    """
    of_data = [not role.trained for role in plan.roles]
    signs = []
    for group in groups:
        size = jnp.abs(loss).astype(group.memory.dtype)
        steep = (size > _LARGE) & (jnp.abs(group.cotangent[-1]) > STEEP * size)
        zero = group.after[-1] == 0
        signs.append((zero & (steep | group.group.column(of_data))).any())
    return jnp.array(signs, bool).any()
