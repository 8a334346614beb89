"""Risk-sensitive objectives."""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from compjax._markers.functions import logmeanexp, mean, moments
from compjax.losses._inputs import positive, prepare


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
    return risk_aversion * jnp.sqrt(downside) - average


def tilted(
    losses: ArrayLike, temperature: float = 1.0, *, where: ArrayLike | None = None
) -> jax.Array:
    """``temperature * log(mean(exp(losses / temperature)))``, the dual of KL-DRO.

    It runs from the mean loss, at a high temperature, to the worst.
    """
    positive(temperature=temperature)
    where, losses = prepare(where, losses=losses)
    return temperature * logmeanexp(losses / temperature, where=where)
