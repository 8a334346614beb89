"""Fixed and scheduled rates, and the self-tuning rate of tables (docs/tables.md)."""

from typing import Any, Literal, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
import optax

from compjax._statistics import divide, lerp

Rate: TypeAlias = Literal["auto"] | float | jax.Array | optax.Schedule

FIRST_TABLE_RATE = 0.5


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
