"""What the parts of a step share: its loss, arguments and settings."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax

from compjax import _axes
from compjax._dependence import Role
from compjax._interpreter import Program
from compjax._rates import Rate


class Plan(NamedTuple):
    """A loss traced at its arguments, and the settings of its step.

    Attributes:
        program: The loss.
        params: Its parameters.
        batch: Its batch.
        roles: Each marker's part in it.
        rates: Each marker's rate.
        adjoint_rate: The adjoints' rate, if it is another.
        warmup_steps: The number of first steps with a zero gradient, if it is set.
        axes: The named axes over which the batch is split.
    """

    program: Program
    params: Any
    batch: Any
    roles: Sequence[Role]
    rates: Sequence[Rate]
    adjoint_rate: Rate | None
    warmup_steps: int | jax.Array | None
    axes: _axes.Names
