"""Risk-sensitive objectives."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from compjax._markers.functions import logmeanexp, mean, moments
from compjax.losses._inputs import prepare, share


def mean_variance(
    returns: ArrayLike, risk_aversion: float = 1.0, *, where: ArrayLike | None = None
) -> jax.Array:
    """``risk_aversion * variance - mean`` of the returns."""
    where, returns = prepare(where, returns=returns)
    average, variance = moments(returns, where=where, epsilon=0)
    return risk_aversion * variance - average


def sharpe(
    returns: ArrayLike, *, epsilon: float = 0.0, where: ArrayLike | None = None
) -> jax.Array:
    """``-mean / sqrt(variance + epsilon)`` of the excess returns."""
    where, returns = prepare(where, returns=returns)
    average, variance = moments(returns, where=where, epsilon=epsilon)
    return -average * jax.lax.rsqrt(variance + epsilon)


def mean_semideviation(
    returns: ArrayLike, risk_aversion: float = 1.0, *, where: ArrayLike | None = None
) -> jax.Array:
    """``risk_aversion * sqrt(mean(min(returns - mean, 0) ** 2)) - mean``."""
    where, returns = prepare(where, returns=returns)
    average = mean(returns, where=where)
    downside = mean(jnp.minimum(returns - average, 0) ** 2, where=where)
    level = downside == 0  # Equal returns: the root has no derivative, but a minimum.
    return (
        risk_aversion * jnp.where(level, 0, jnp.sqrt(jnp.where(level, 1, downside)))
        - average
    )


def tilted(
    losses: ArrayLike, temperature: float = 1.0, *, where: ArrayLike | None = None
) -> jax.Array:
    """``temperature * log(mean(exp(losses / temperature)))``, the dual of KL-DRO.

    It runs from the mean loss, at a high temperature, to the worst. A negative
    temperature goes towards the best instead, and so damps outliers.
    """
    if not isinstance(temperature, jax.core.Tracer) and not np.all(
        np.abs(temperature) > 0
    ):
        raise ValueError(
            f"temperature must be above or below 0, but got {temperature}."
        )
    where, losses = prepare(where, losses=losses)
    return temperature * logmeanexp(losses / temperature, where=where)


def cvar(
    losses: ArrayLike,
    threshold: ArrayLike,
    fraction: float = 0.1,
    *,
    where: ArrayLike | None = None,
) -> jax.Array:
    """``threshold + mean(relu(losses - threshold)) / fraction``.

    Train the scalar ``threshold`` as a parameter. The minimum over it is the mean of
    the worst ``fraction`` of the losses (Rockafellar and Uryasev, 2000).
    """
    share(fraction=fraction)
    if jnp.ndim(threshold):
        raise ValueError(
            f"threshold must be a scalar, not of shape {jnp.shape(threshold)}."
        )
    where, losses = prepare(where, losses=losses)
    return mean(threshold + jax.nn.relu(losses - threshold) / fraction, where=where)
