"""Gives a value a stand-in that is used only where the loss divides by it."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from compjax._jaxpr.body import bind
from compjax._jaxpr.roles import divisor


class StandIns:
    """Evaluates equations, and carries stand-ins along beside their values.

    They pass through what combines them with each other and with scalars, such as an
    epsilon. A division takes the stand-in wherever that is over twice the divisor.
    """

    def __init__(self) -> None:
        self._pairs: dict[int, tuple[Any, Any]] = {}  # The value keeps its id in use.

    def add(self, value: jax.Array, stand_in: jax.Array) -> None:
        """Notes the stand-in for ``value``."""
        self._pairs[id(value)] = value, lax.stop_gradient(stand_in)

    def __call__(self, eqn: Any, operands: Sequence[Any]) -> Sequence[Any]:
        pairs = [self._pairs.get(id(x)) for x in operands]
        if not any(pairs):
            return bind(eqn, operands)
        operands = list(operands)
        if (position := divisor(eqn)) is not None and (pair := pairs[position]):
            value, stand_in = pair
            larger = abs(stand_in) > 2 * abs(value)
            operands[position] = jnp.where(larger, stand_in, value)
            return bind(eqn, operands)
        outputs = bind(eqn, operands)
        mixed = list(zip(pairs, operands, strict=True))
        if not eqn.effects and all(pair or not jnp.ndim(x) for pair, x in mixed):
            stand_ins = [pair[1] if pair else x for pair, x in mixed]
            for value, stand_in in zip(outputs, bind(eqn, stand_ins), strict=True):
                self.add(value, stand_in)
        return outputs
