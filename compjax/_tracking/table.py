"""Tables with one estimate for each example. A step touches only its batch's rows.

The equations are in docs/tables.md.
"""

import functools
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import lax

from compjax._jaxpr.marker import Marker
from compjax._jaxpr.primitive import Observation, Parts
from compjax._markers.kinds import Kind, all_finite, select
from compjax._markers.pooling import pool
from compjax._tracking import table_rate
from compjax._tracking.average import with_derivative
from compjax._tracking.counts import weigh
from compjax._tracking.tracker import Rates, Report

_FEW_ROWS = 256


class Table(NamedTuple):
    """A `Tracker`. Rows have no adjoint: a cotangent flows straight into its batch.

    Attributes:
        value: The estimates, with a row for each example.
        memory: For each entry, its visits and its moving count. They lie side by side
            in the last axis, so that a row costs one cache miss.
        current_rate: The rate that all rows share.
        evidence: The moving sums from which that is tuned.
        bad_ids: The number of ids so far that were out of range.
    """

    value: Parts
    memory: jax.Array
    current_rate: jax.Array
    evidence: jax.Array
    bad_ids: jax.Array

    @classmethod
    def init(cls, marker: Marker[Kind]) -> Self:
        return cls(
            value=tuple(jnp.zeros(shape, marker.dtype) for shape in marker.shapes),
            memory=jnp.zeros((*marker.shapes[0], 2), marker.dtype),
            current_rate=jnp.full(marker.loops, table_rate.FIRST, marker.dtype),
            evidence=jnp.zeros((*marker.loops, 4), marker.dtype),
            bad_ids=jnp.zeros(marker.loops, jnp.int32),
        )

    @functools.partial(jax.jit, static_argnames=["marker"])
    def observe(
        self,
        marker: Marker[Kind],
        rates: Rates,
        seen: Observation[jax.Array],
        probe: Parts,
    ) -> tuple[Parts, None, Report]:
        kind, ids, own = marker.kind, seen.ids, lax.stop_gradient(seen.statistic[0])
        weight = jnp.broadcast_to(seen.weight, own.shape)
        in_range = (ids >= 0) & (ids < len(self.memory))
        bad = (weight > 0).reshape(len(ids), -1).any(1) & ~in_range
        statistic, weight = _pool_duplicates(kind, seen.statistic, weight, ids)

        old = tuple(_rows(part, ids, 0) for part in self.value)
        memory = _rows(self.memory, ids, 0)
        visits, mass = jnp.unstack(memory, axis=-1)
        rate = self.current_rate if rates.fixed is None else rates.fixed
        _, mass, gain = weigh(visits, mass, weight, rate)
        new = kind.blend(old, lax.stop_gradient(statistic), gain)
        shares = kind.linearize(select(weight > 0, statistic, new), new)

        finite, evidence = all_finite(new), self.evidence
        if rates.fixed is None:
            votes = finite & (visits > 0)
            fresh = table_rate.evidence(
                seen.noise, own - old[0], kind.magnitude(own), votes
            )
            evidence, rate = table_rate.update(evidence, rate, fresh)
        memory = select(weight > 0, jnp.stack([visits + 1, mass], -1), memory)
        rows = Table(new, memory, rate, evidence, bad.sum(dtype=jnp.int32))
        report = Report((rows, ids.astype(jnp.int32), in_range), finite, ~finite)
        return tuple(map(with_derivative, new, shares)), None, report

    def update(
        self, marker: Marker[Kind], report: Report, cotangent: Parts, waiting: Any
    ) -> Self:
        """Writes the batch's rows back: in place, if the state was donated."""
        rows, ids, in_range = report.change
        ids = jnp.where(in_range & report.accepted, ids, len(self.memory))
        value, memory = jax.tree.map(
            lambda old, new: old.at[ids].set(new, mode="drop"), self[:2], rows[:2]
        )
        rate, evidence = select(report.accepted, rows[2:4], self[2:4])
        room = jnp.iinfo(jnp.int32).max - self.bad_ids
        bad_ids = self.bad_ids + jnp.minimum(rows.bad_ids, room)
        return type(self)(value, memory, rate, evidence, bad_ids)

    def read(self, seen: Observation[jax.Array]) -> Parts:
        return tuple(_rows(part, seen.ids, jnp.nan) for part in self.value)


def _rows(table: jax.Array, ids: jax.Array, fill: float) -> jax.Array:
    """The rows of a table, with ``fill`` for any id out of range, even a negative."""
    return table.at[ids].get(mode="fill", fill_value=fill, wrap_negative_indices=False)


def _pool_duplicates(
    kind: Kind, statistic: Parts, weight: jax.Array, ids: jax.Array
) -> tuple[Parts, jax.Array]:
    if len(ids) <= _FEW_ROWS:  # Comparing all pairs is faster than sorting.
        group = jnp.argmax(ids[:, None] == ids[None, :], 1)
    else:
        group = jnp.searchsorted(jnp.sort(ids), ids)
    return pool(
        kind,
        (statistic, weight),
        lambda x: jax.ops.segment_sum(x, group, len(ids))[group],
        lambda x: jax.ops.segment_max(x, group, len(ids))[group],
    )
