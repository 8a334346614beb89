"""Checks and masks that the losses share."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from compjax._markers.reduction import as_mask, widen


def mask(where: ArrayLike | None, shape: tuple[int, ...]) -> Any:
    """A mask over the leading axes, spread over ``shape``. None stays None."""
    if where is None:
        return None
    where = jnp.asarray(where)
    if where.shape != shape[: where.ndim]:
        raise ValueError(
            f"`where` has shape {where.shape}, but must match the leading axes of the "
            f"values, of shape {shape}. Pass one boolean for each example."
        )
    return as_mask(jnp.expand_dims(where, range(where.ndim, len(shape))), shape)


def prepare(
    where: ArrayLike | None, ndim: int | None = None, **arrays: ArrayLike
) -> Any:
    """The mask, then the arrays: of one shape, in float32 or wider, 0 where masked."""
    values = [widen(x) for x in arrays.values()]
    shape = values[0].shape
    if any(x.shape != shape for x in values) or len(shape) != (
        ndim or max(len(shape), 1)
    ):
        found = ", ".join(f"{k} {x.shape}" for k, x in zip(arrays, values, strict=True))
        axes = f"{ndim} axes" if ndim else "the examples along the first axis"
        raise ValueError(
            f"Expected arrays of one shape with {axes}, but got {found}. Remove any "
            "trailing axis of size 1."
        )
    where = mask(where, shape)
    return where, *(x if where is None else jnp.where(where, x, 0) for x in values)


def both(where: jax.Array | None, condition: jax.Array) -> jax.Array:
    """``condition``, limited to the rows that ``where`` selects."""
    return condition if where is None else condition & mask(where, condition.shape)


def require(valid: jax.Array, values: jax.Array, message: str) -> jax.Array:
    """Raises unless all are ``valid``. Under `jit`, makes the others NaN instead."""
    if not isinstance(valid, jax.core.Tracer) and not valid.all():
        raise ValueError(message)
    return values * jnp.where(valid, 1, jnp.nan)


def positive(**settings: Any) -> None:
    """Raises unless each setting is above 0, or traced."""
    for name, value in settings.items():
        if not isinstance(value, jax.core.Tracer) and not np.all(np.asarray(value) > 0):
            raise ValueError(f"{name} must be above 0, but got {value}.")


def share(**settings: Any) -> None:
    """Raises unless each setting is in (0, 1], or traced."""
    for name, value in settings.items():
        if not isinstance(value, jax.core.Tracer) and not 0 < value <= 1:
            raise ValueError(f"{name} must be above 0 and at most 1, but got {value}.")


def others(index: ArrayLike, rows: int, where: jax.Array | None) -> jax.Array:
    """Which pairs of a batch's rows are two different, selected examples."""
    ids = jnp.asarray(index)
    if ids.shape != (rows,):
        raise ValueError(
            f"index must hold one id for each of the {rows} examples, but has shape "
            f"{ids.shape}."
        )
    pairs = ids[:, None] != ids[None, :]
    return pairs if where is None else pairs & where[:, None] & where[None, :]
