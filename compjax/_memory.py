"""What is remembered besides the estimates, and how it lies in one array.

Every array here has shape ``(..., entries)``, or ``(..., 1)`` where all entries agree,
or ``(..., parts * entries)`` with the parts of the statistic side by side.
Each index of the leading axes is an independent *row*: one marker, or one iteration or
lane of a marker under `scan` or `vmap`.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from compjax._statistics import Mean, Parts


class Tuner(NamedTuple):
    """The state of a self-tuning rate. The first six have one entry for each row.

    Attributes:
        rate: The rate per observation, or 0 before the first step.
        wish: The rate that the innovations alone ask for.
        floor: The lowest that the rate may be.
        ceiling: The highest, or 0 while that is unknown.
        sway: The usual size of the trend, as a share of the noise.
        restarts: How often an outlier has made the estimate start afresh.
        trend: The moving average of the innovations.
        rms: Their moving root mean square.
        last: The estimate at the last review.
        drift: How far the parameters move the statistic, per root of a step.
        noise: How far a batch's statistic lies from the estimate.
    """

    rate: jax.Array
    wish: jax.Array
    floor: jax.Array
    ceiling: jax.Array
    sway: jax.Array
    restarts: jax.Array
    trend: jax.Array
    rms: jax.Array
    last: jax.Array
    drift: jax.Array
    noise: jax.Array


class Counts(NamedTuple):
    """How much data an estimate rests on.

    Attributes:
        age: Steps since an entry was first observed.
        presence: The long-run share of those steps that had values for it.
        usual_share: The long-run share of values that are selected.
        mass: The moving average of the number of values selected.
    """

    age: jax.Array
    presence: jax.Array
    usual_share: jax.Array
    mass: jax.Array


class Tracker(NamedTuple):
    """All that it takes to update estimates.

    The ages only set lower limits on rates, so it does no harm that in float32 they
    stop at 2**24.

    Attributes:
        adjoint: The moving average of the cotangent, in the statistic's units.
        adjoint_age: The number of cotangents in that average. They count from when
            the estimate (for moments, the variance) first leaves 0.
        counts: For each entry if there is a mask, and otherwise for each row.
        tuner: The state of the rate.
    """

    adjoint: jax.Array
    adjoint_age: jax.Array
    counts: Counts
    tuner: Tuner


@dataclasses.dataclass(frozen=True)
class Layout:
    """How a `Tracker` lies along the last axis of one array, its *memory*.

    Each leaf of a state costs time at every call of a compiled step.

    Attributes:
        kind: The kind of statistic.
        entries: Its number of entries in one row.
        masked: Whether each entry has its own counts.
    """

    kind: Mean
    entries: int
    masked: bool

    def _widths(self) -> tuple[list[int], Any]:
        entries: Any = self.entries
        one: Any = 1
        parts, count = entries * self.kind.parts, entries if self.masked else one
        tuner = Tuner._make([one] * 6 + [parts] * 5)
        return jax.tree.flatten(Tracker(parts, entries, Counts(*[count] * 4), tuner))

    def blank(self, rows: int, dtype: jnp.dtype) -> jax.Array:
        """The memory of rows that have seen nothing."""
        return jnp.zeros((rows, sum(self._widths()[0])), dtype)

    def unpack(self, memory: jax.Array) -> Tracker:
        """The inverse of `pack`."""
        widths, structure = self._widths()
        return structure.unflatten(jax.lax.split(memory, widths, memory.ndim - 1))


def join(parts: Sequence[Any]) -> jax.Array:
    """Lays the parts of a statistic side by side."""
    return jnp.concatenate(parts, -1)


def for_parts(x: jax.Array, kind: Mean) -> jax.Array:
    """Repeats what is known of each entry for each part."""
    return x if x.shape[-1] == 1 else join([x] * kind.parts)


def pack(tracker: Tracker) -> jax.Array:
    """A tracker's memory."""
    return join(jax.tree.leaves(tracker))


class Observation(NamedTuple):
    """What markers saw in a batch.

    Attributes:
        statistic: The batch's statistic.
        weight: With a mask, the number of values selected for each entry.
        ran: False for a marker in a branch that was not taken.
    """

    statistic: Parts
    weight: jax.Array | None
    ran: Any

    def selected(self, total: jax.Array) -> jax.Array:
        """The number of values selected, of ``total``."""
        return total if self.weight is None else self.weight


def observation(
    statistic: Parts, weight: jax.Array | None, like: jax.Array
) -> Observation:
    """A marker's operands, with the rows and the type of its estimate."""
    rows = like.shape[:-1]
    statistic, weight = jax.tree.map(
        lambda x: x.reshape(*rows, -1).astype(like.dtype), (statistic, weight)
    )
    return Observation(statistic, weight, np.ones((*rows, 1), bool))


def zero_parts(kind: Mean, like: jax.Array) -> Any:
    """Constant zeros for each part of an estimate whose parts lie side by side."""
    return tuple(np.split(np.zeros(like.shape, like.dtype), kind.parts, -1))


def not_run(kind: Mean, masked: bool, like: jax.Array) -> Observation:
    """The observation of a marker in a branch that was not taken."""
    zeros = zero_parts(kind, like)
    return Observation(zeros, zeros[0] if masked else None, zeros[0][..., :1] != 0)
