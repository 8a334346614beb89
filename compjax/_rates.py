"""Fixed, scheduled and self-tuning rates. See docs/algorithm.md and docs/tables.md."""

from typing import Any, Literal, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
import optax

from compjax._statistics import Parts, divide, lerp

Rate: TypeAlias = Literal["auto"] | float | jax.Array | optax.Schedule

ENOUGH_VALUES = 64
"""The number of values whose statistic is good enough to train with at first."""

FIRST_TABLE_RATE = 0.5

_OUTLIER = 100.0


def is_auto(rate: Rate | None) -> bool:
    """Whether a checked rate tunes itself."""
    return isinstance(rate, str)


def check(rate: Any, argument: str = "rate", *, auto: bool = True) -> None:
    """Raises unless ``rate`` is valid. A traced value is clipped on use instead."""
    if callable(rate) or (auto and isinstance(rate, str) and rate == "auto"):
        return
    if isinstance(rate, jax.core.Tracer):
        valid = jnp.ndim(rate) == 0
    else:
        number = isinstance(rate, int | float | np.number | np.ndarray | jax.Array)
        valid = number and np.ndim(rate) == 0 and 0 < float(rate) <= 1
    if not valid:
        other = '"auto"' if auto else "None"
        raise ValueError(
            f"{argument} must be a number in (0, 1], an optax schedule or {other}, "
            f"but got {rate!r}. It is the weight of the newest batch, so a momentum "
            "of 0.99 is a rate of 0.01."
        )


def static(rate: Any) -> Rate | None:
    """Checks a marker's own rate, and returns it in a form that a jaxpr can hold."""
    if rate is None:
        return None
    if isinstance(rate, jax.core.Tracer):
        raise ValueError(
            "A marker's own rate cannot be a traced value. Give the marker a Python "
            "number or a schedule, or pass the traced rate to the transformation."
        )
    check(rate)
    return rate if callable(rate) or is_auto(rate) else float(rate)


def at_step(rate: Any, step: jax.Array, dtype: jnp.dtype) -> jax.Array:
    """The value of a fixed or scheduled rate after ``step`` steps."""
    value = rate(step) if callable(rate) else rate
    return jnp.clip(jnp.asarray(value).astype(dtype), 0, 1)


class Tuner(NamedTuple):
    """The state of self-tuning rates, with one row for each rate.

    Attributes:
        current_rate: The rate per observation, of shape ``(rows, 1)``.
        drift: The moving average of each entry's innovations.
        rms: Their moving root mean square.
    """

    current_rate: jax.Array
    drift: Parts
    rms: Parts


def first_rate(total: jax.Array) -> jax.Array:
    """The rate at which a marker over ``total`` values starts."""
    return jnp.minimum(1, total / ENOUGH_VALUES)


def change_units(tuner: Tuner, factor: jax.Array) -> Tuner:
    """Rescales the innovations so far, at most up to the size of an outlier."""
    factor = jnp.minimum(factor, _OUTLIER / tuner.rms[0])
    return tuner._replace(
        drift=(tuner.drift[0] * factor,), rms=(tuner.rms[0] * factor,)
    )


def tune(
    tuner: Tuner,
    innovations: Parts,
    observed: jax.Array,
    earlier: jax.Array,
    total: jax.Array,
) -> Tuner:
    """Raises a rate whose innovations keep their sign, and lowers it otherwise.

    Args:
        tuner: The state so far.
        innovations: How far this batch lay from each estimate.
        observed: Which entries this batch had values for. The rest stand still.
        earlier: The number of earlier batches that had values for each entry.
        total: The number of values behind each entry, selected or not.
    """
    live = observed & (earlier > 0)
    rate = jnp.maximum(tuner.current_rate, 1 / (earlier + 1))
    rms_rate = jnp.maximum(jnp.minimum(rate, 0.05), 1 / jnp.maximum(earlier, 1))

    drifts, spreads, agreement, voters = [], [], [], []
    for delta, drift, old in zip(innovations, tuner.drift, tuner.rms, strict=True):
        limit = jnp.where(old > 0, _OUTLIER * old, jnp.inf)
        delta = jnp.clip(delta, -limit, limit)
        rms = jnp.hypot(jnp.sqrt(1 - rms_rate) * old, jnp.sqrt(rms_rate) * delta)
        votes = live & (rms > 0)
        agreement.append(jnp.where(votes, (delta / rms) * (drift / rms), 0))
        voters.append(votes.astype(rms.dtype))
        drifts.append(jnp.where(live, drift + rate * (delta - drift), drift))
        spreads.append(jnp.where(live, rms, old))

    def row_sum(parts: list[jax.Array]) -> jax.Array:
        return sum(parts[1:], parts[0]).sum(-1, keepdims=True)

    change = jnp.clip(divide(row_sum(agreement), row_sum(voters)), -0.5, 0.5)
    # Past 10,000 values and 1,000 steps, the lag of a longer memory outweighs its gain.
    slowest = jnp.minimum(1e-4 * total, 1e-3)
    rate = jnp.clip(tuner.current_rate * jnp.exp(change), slowest, 1)
    return Tuner(rate, tuple(drifts), tuple(spreads))


def table_evidence(
    noise: jax.Array,
    innovation: jax.Array,
    magnitude: jax.Array | float,
    votes: jax.Array,
) -> jax.Array:
    """What a batch's revisited entries say about a table's rate, as four sums.

    Args:
        noise: Each observation's sampling variance, or NaN.
        innovation: How far it lay from the entry's estimate.
        magnitude: The size of the statistic.
        votes: Which entries count.
    """
    relative = jnp.minimum(noise / jnp.square(magnitude), 1)
    known = jnp.isfinite(relative)
    terms = jnp.stack(
        [
            noise,
            jnp.square(innovation),
            jnp.where(known, relative, 0),
            known.astype(noise.dtype),
        ],
        -1,
    )
    votes &= jnp.isfinite(terms).all(-1)
    return jnp.where(votes[..., None], terms, 0).reshape(-1, 4).sum(0)


def tune_table(
    evidence: jax.Array, rate: jax.Array, fresh: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Adds a batch's `table_evidence`, and returns the sums and the table's rate."""
    evidence = jnp.where(
        fresh.any() & jnp.isfinite(fresh).all(), lerp(evidence, fresh, 0.02), evidence
    )
    noise, change, relative, known = jnp.unstack(evidence)
    # The share of the innovations that sampling does not explain is the Kalman gain.
    # But a noisy observation biases its own gradient in proportion to its weight.
    ceiling = jnp.maximum(1 - divide(relative, known), 1 / 3)
    tuned = jnp.clip(1 - divide(noise, change), 1e-3, ceiling)
    return evidence, jnp.where(change > 0, tuned, rate)
