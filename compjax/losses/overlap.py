"""Overlap of soft predictions and targets, pooled over the data set."""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from compjax._markers.functions import mean
from compjax._markers.kinds import divide
from compjax.losses._inputs import positive, prepare


def tversky(
    probabilities: ArrayLike,
    targets: ArrayLike,
    alpha: float = 0.5,
    beta: float = 0.5,
    *,
    class_axis: int | None = None,
    where: ArrayLike | None = None,
) -> jax.Array:
    """``1 - TP / (TP + alpha * FP + beta * FN)``, or 1 if that divides by 0.

    Args:
        probabilities: Predictions from 0 to 1.
        targets: 0 or 1, in the same shape.
        alpha: The cost of a false positive.
        beta: The cost of a false negative.
        class_axis: An axis of classes, whose losses are averaged. By default all
            entries are pooled.
        where: A mask over examples, or over their pixels too.
    """
    where, p, y = prepare(where, probabilities=probabilities, targets=targets)
    axes = list(range(p.ndim))
    if class_axis is not None:
        del axes[class_axis]
    hits = p * y
    total = hits + alpha * (p - hits) + beta * (y - hits)
    return 1 - jnp.mean(
        divide(mean(hits, axes, where=where), mean(total, axes, where=where))
    )


def dice(
    probabilities: ArrayLike,
    targets: ArrayLike,
    *,
    class_axis: int | None = None,
    where: ArrayLike | None = None,
) -> jax.Array:
    """``1 - 2 TP / (2 TP + FP + FN)``. The arguments are those of `tversky`."""
    return tversky(probabilities, targets, class_axis=class_axis, where=where)


def f_beta(
    probabilities: ArrayLike,
    targets: ArrayLike,
    beta: float = 1.0,
    *,
    class_axis: int | None = None,
    where: ArrayLike | None = None,
) -> jax.Array:
    """One minus the F-score in which recall counts ``beta`` times as much as precision.

    The other arguments are those of `tversky`.
    """
    positive(beta=beta)
    alpha = 1 / (1 + beta**2)
    return tversky(
        probabilities, targets, alpha, 1 - alpha, class_axis=class_axis, where=where
    )
