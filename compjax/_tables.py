"""Tables with one estimate for each example. A step touches only its batch's rows.

The equations are in docs/tables.md.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from compjax import _statistics
from compjax._statistics import Mean, Parts, divide, lerp

_SLOWEST = 1e-3
_TUNING_PER_PASS = 2.0
_FEW_ROWS = 256


class Table(NamedTuple):
    """What is remembered about a table besides its estimates.

    Attributes:
        memory: For each entry, its visits, its moving count and its last innovation.
            They lie side by side in the last axis, so a row costs one cache miss.
        current_rate: The rate that all rows share.
        entries_seen: The number of entries that have been visited.
        bad_ids: The number of ids so far that were out of range.
    """

    memory: jax.Array
    current_rate: jax.Array
    entries_seen: jax.Array
    bad_ids: jax.Array


class Visit(NamedTuple):
    """A step's changes to a table. All zeros is no change.

    Attributes:
        ids: The batch's rows.
        writes: Which of them are to be written.
        value: Their new estimates.
        memory: Their new memory.
        agreement: The sum over entries of how well two innovations in a row agree.
        first_seen: The number of entries visited for the first time.
        bad_ids: The number of ids out of range.
        bad_values: Whether some estimate was not finite.
    """

    ids: jax.Array
    writes: jax.Array
    value: Parts
    memory: jax.Array
    agreement: jax.Array
    first_seen: jax.Array
    bad_ids: jax.Array
    bad_values: jax.Array


def init(value: jax.Array, loops: int) -> Table:
    """An unvisited table, for estimates with ``loops`` axes before their rows."""
    shape, dtype = value.shape[:loops], value.dtype
    return Table(
        memory=jnp.zeros((*value.shape, 3), dtype),
        current_rate=jnp.ones(shape, dtype),
        entries_seen=jnp.zeros(shape, jnp.int32),
        bad_ids=jnp.zeros(shape, jnp.int32),
    )


def no_visit(value: Parts, loops: int, rows: int) -> Visit:
    """The visit of a marker that did not run."""
    outer, inner, dtype = (
        value[0].shape[:loops],
        value[0].shape[loops + 1 :],
        value[0].dtype,
    )
    return Visit(
        ids=jnp.zeros((*outer, rows), jnp.int32),
        writes=jnp.zeros((*outer, rows), bool),
        value=(jnp.zeros((*outer, rows, *inner), dtype),) * len(value),
        memory=jnp.zeros((*outer, rows, *inner, 3), dtype),
        agreement=jnp.zeros(outer, dtype),
        first_seen=jnp.zeros(outer, jnp.int32),
        bad_ids=jnp.zeros(outer, jnp.int32),
        bad_values=jnp.zeros(outer, bool),
    )


def read(table: jax.Array, ids: jax.Array, fill: float) -> jax.Array:
    """The rows of a table, with ``fill`` for any id out of range, even a negative."""
    return table.at[ids].get(mode="fill", fill_value=fill, wrap_negative_indices=False)


def _pool_duplicates(
    kind: Mean, statistic: Parts, weight: jax.Array, ids: jax.Array
) -> tuple[Parts, jax.Array]:
    if len(ids) <= _FEW_ROWS:  # Comparing all pairs is faster than sorting.
        group = jnp.argmax(ids[:, None] == ids[None, :], 1)
    else:
        group = jnp.searchsorted(jnp.sort(ids), ids)
    return _statistics.pool_by_count(
        kind,
        statistic,
        weight,
        lambda x: jax.ops.segment_sum(x, group, len(ids))[group],
        lambda x: jax.ops.segment_max(x, group, len(ids))[group],
    )


@functools.partial(jax.jit, static_argnames=["kind"])
def substitute(
    table: Table,
    value: Parts,
    statistic: Parts,
    weight: jax.Array,
    ids: jax.Array,
    *,
    kind: Mean,
) -> tuple[Parts, Visit]:
    """Returns the new estimates of a batch's rows, and what to write back.

    Rows have no adjoint: the cotangent flows straight into this batch's statistic.
    """
    in_range = (ids >= 0) & (ids < len(table.memory))
    selected = (weight > 0).reshape(len(ids), -1).any(1)
    statistic, weight = _pool_duplicates(kind, statistic, weight, ids)
    seen, observed = lax.stop_gradient(statistic), weight > 0

    old = tuple(read(part, ids, 0) for part in value)
    memory = read(table.memory, ids, 0)
    visits, mass, last = jnp.unstack(memory, axis=-1)
    rate = jnp.maximum(table.current_rate, 1 / (visits + 1))
    mass = lerp(mass, weight, rate)
    new = kind.blend(old, seen, jnp.minimum(divide(rate * weight, mass), 1))

    statistic = tuple(
        jnp.where(observed, h, e) for h, e in zip(statistic, new, strict=True)
    )
    estimate = tuple(
        e + (h - lax.stop_gradient(h))
        for e, h in zip(new, kind.linearize(statistic, new), strict=True)
    )

    innovation = jnp.where(visits > 0, seen[0] - old[0], 0)
    size = jnp.hypot(innovation, last)
    agreement = 2 * divide(innovation, size) * divide(last, size)
    updated = jnp.stack([visits + 1, mass, innovation], -1)
    finite = jnp.isfinite(jnp.stack(new)).all()
    writes = in_range & finite
    counts = observed & jnp.expand_dims(writes, range(1, observed.ndim))
    return estimate, Visit(
        ids=ids.astype(jnp.int32),
        writes=writes,
        value=new,
        memory=jnp.where(observed[..., None], updated, memory),
        agreement=jnp.where(counts & jnp.isfinite(agreement), agreement, 0).sum(),
        first_seen=(counts & (visits == 0)).sum(dtype=jnp.int32),
        bad_ids=(selected & ~in_range).sum(dtype=jnp.int32),
        bad_values=~finite,
    )


def update(table: Table, value: Parts, visit: Visit, tune: bool) -> tuple[Parts, Table]:
    """Writes a visit back: in place, if the state was donated."""
    if table.current_rate.ndim:  # One table for each iteration of a scan.
        return jax.vmap(functools.partial(update, tune=tune))(table, value, visit)

    ids = jnp.where(visit.writes, visit.ids, len(table.memory))
    value, memory = jax.tree.map(
        lambda old, new: old.at[ids].set(new, mode="drop"),
        (value, table.memory),
        (visit.value, visit.memory),
    )
    entries, rate = (
        _saturating_add(table.entries_seen, visit.first_seen),
        table.current_rate,
    )
    if (
        tune
    ):  # A new rate shows in the innovations a pass later, so it moves that slowly.
        change = _TUNING_PER_PASS * divide(visit.agreement, entries.astype(rate.dtype))
        rate = jnp.clip(rate * jnp.exp(change), _SLOWEST, 1)
    return value, Table(
        memory, rate, entries, _saturating_add(table.bad_ids, visit.bad_ids)
    )


def _saturating_add(counter: jax.Array, more: jax.Array) -> jax.Array:
    return counter + jnp.minimum(more, jnp.iinfo(counter.dtype).max - counter)
