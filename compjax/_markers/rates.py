"""What a user may pass as a rate."""

from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
import optax

type Rate = Literal["auto"] | float | jax.Array | optax.Schedule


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


def at_step(rate: Any, step: jax.Array) -> jax.Array | None:
    """The value of a fixed or scheduled rate after ``step`` steps. Otherwise None."""
    if rate is None or is_auto(rate):
        return None
    value = rate(step) if callable(rate) else rate
    return jnp.clip(jnp.asarray(value).astype(float), 0, 1)
