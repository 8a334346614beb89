"""Tables with one estimate for each example. A step touches only its batch's rows.

The equations are in docs/tables.md.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from compjax import _rates, _statistics
from compjax._statistics import Mean, Parts, divide, lerp

_FEW_ROWS = 256


class Table(NamedTuple):
    """What is remembered about a table besides its estimates.

    Attributes:
        memory: For each entry, its visits and its moving count. They lie side by side
            in the last axis, so that a row costs one cache miss.
        current_rate: The rate that all rows share.
        evidence: The moving sums from which that is tuned.
        bad_ids: The number of ids so far that were out of range.
    """

    memory: jax.Array
    current_rate: jax.Array
    evidence: jax.Array
    bad_ids: jax.Array


class Visit(NamedTuple):
    """A step's changes to a table. All zeros is no change.

    Attributes:
        ids: The batch's rows.
        writes: Which of them are to be written.
        value: Their new estimates.
        memory: Their new memory.
        evidence: This batch's terms of `Table.evidence`.
        bad_ids: The number of ids out of range.
        bad_values: Whether some estimate was not finite.
    """

    ids: jax.Array
    writes: jax.Array
    value: Parts
    memory: jax.Array
    evidence: jax.Array
    bad_ids: jax.Array
    bad_values: jax.Array


def init(value: jax.Array, loops: int) -> Table:
    """An unvisited table, for estimates with ``loops`` axes before their rows."""
    shape, dtype = value.shape[:loops], value.dtype
    return Table(
        memory=jnp.zeros((*value.shape, 2), dtype),
        current_rate=jnp.full(shape, _rates.FIRST_TABLE_RATE, dtype),
        evidence=jnp.zeros((*shape, 4), dtype),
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
        memory=jnp.zeros((*outer, rows, *inner, 2), dtype),
        evidence=jnp.zeros((*outer, 4), dtype),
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
    noise: jax.Array,
    ids: jax.Array,
    *,
    kind: Mean,
) -> tuple[Parts, Visit]:
    """Returns the new estimates of a batch's rows, and what to write back.

    Rows have no adjoint: the cotangent flows straight into this batch's statistic.
    """
    in_range = (ids >= 0) & (ids < len(table.memory))
    selected = (weight > 0).reshape(len(ids), -1).any(1)
    own = lax.stop_gradient(statistic[0])
    statistic, weight = _pool_duplicates(kind, statistic, weight, ids)
    seen, observed = lax.stop_gradient(statistic), weight > 0

    old = tuple(read(part, ids, 0) for part in value)
    memory = read(table.memory, ids, 0)
    visits, mass = jnp.unstack(memory, axis=-1)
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

    updated = jnp.stack([visits + 1, mass], -1)
    finite = jnp.isfinite(jnp.stack(new)).all()
    writes = in_range & finite
    revisited = finite & (visits > 0)
    evidence = _rates.table_evidence(
        noise, own - old[0], kind.magnitude((own,)), revisited
    )
    return estimate, Visit(
        ids=ids.astype(jnp.int32),
        writes=writes,
        value=new,
        memory=jnp.where(observed[..., None], updated, memory),
        evidence=evidence,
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
    evidence, rate = table.evidence, table.current_rate
    if tune:
        evidence, rate = _rates.tune_table(evidence, rate, visit.evidence)
    room = jnp.iinfo(jnp.int32).max - table.bad_ids
    return value, Table(
        memory, rate, evidence, table.bad_ids + jnp.minimum(visit.bad_ids, room)
    )
