"""Objectives on the statistics of embeddings and predictions."""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from compjax._markers.covariance import covariance as covariance_of
from compjax._markers.functions import logmeanexp, mean
from compjax.losses._inputs import prepare


def _rows(where: jax.Array | None) -> jax.Array | None:
    return None if where is None else where[:, 0]


def _off_diagonal(matrix: jax.Array) -> jax.Array:
    return jnp.sum(matrix**2, where=~jnp.eye(len(matrix), dtype=bool))


def barlow_twins(
    a: ArrayLike,
    b: ArrayLike,
    redundancy: float = 5e-3,
    *,
    epsilon: float = 1e-5,
    where: ArrayLike | None = None,
) -> jax.Array:
    """``sum((1 - C_ii) ** 2) + redundancy * sum(C_ij ** 2 for i != j)``.

    ``C`` is the cross-correlation of two views' embeddings, each of shape
    ``(examples, features)``. After Zbontar et al. (2021).
    """
    where, a, b = prepare(where, 2, a=a, b=b)
    found = covariance_of(a, b, where=_rows(where), epsilon=epsilon)
    correlation = found.correlation(epsilon)
    invariance = jnp.sum((1 - jnp.diag(correlation)) ** 2)
    return invariance + redundancy * _off_diagonal(correlation)


def vicreg(
    a: ArrayLike,
    b: ArrayLike,
    invariance: float = 25.0,
    variance: float = 25.0,
    covariance: float = 1.0,
    *,
    epsilon: float = 1e-4,
    where: ArrayLike | None = None,
) -> jax.Array:
    """The weighted sum of VICReg's three terms, after Bardes et al. (2022).

    Invariance is ``mean((a - b) ** 2)`` over all entries. Variance is the mean of
    ``relu(1 - sqrt(var + epsilon))`` over features and views. Covariance is the sum
    of both views' squared off-diagonal covariances, over the number of features.
    """
    where, a, b = prepare(where, 2, a=a, b=b)
    loss = invariance * mean((a - b) ** 2, where=where)
    for z in (a, b):
        found = covariance_of(z, where=_rows(where), epsilon=epsilon)
        deviations = jnp.sqrt(found.variance_x + epsilon)
        loss += variance / 2 * jnp.mean(jax.nn.relu(1 - deviations))
        loss += covariance * _off_diagonal(found.matrix) / z.shape[1]
    return loss


def mine(
    joint: ArrayLike, marginal: ArrayLike, *, where: ArrayLike | None = None
) -> jax.Array:
    """Minus the Donsker-Varadhan bound on mutual information (Belghazi et al., 2018).

    Args:
        joint: The critic's scores on pairs that belong together.
        marginal: Its scores on as many independent pairs.
        where: A mask over examples.
    """
    where, joint, marginal = prepare(where, joint=joint, marginal=marginal)
    return logmeanexp(marginal, where=where) - mean(joint, where=where)


def coral(
    source: ArrayLike, target: ArrayLike, *, where: ArrayLike | None = None
) -> jax.Array:
    """The mean squared difference of two domains' covariances, over 4.

    Each has the shape ``(examples, features)``. After Sun and Saenko (2016).
    """
    where, *domains = prepare(where, 2, source=source, target=target)
    a, b = (covariance_of(z, where=_rows(where)).matrix for z in domains)
    return jnp.mean((a - b) ** 2) / 4


def pearson(
    predictions: ArrayLike,
    targets: ArrayLike,
    *,
    epsilon: float = 1e-12,
    where: ArrayLike | None = None,
) -> jax.Array:
    """One minus the correlation of two arrays with one number for each example.

    ``epsilon`` is added to each variance, for predictions that start out constant.
    """
    where, a, b = prepare(where, 1, predictions=predictions, targets=targets)
    return 1 - covariance_of(a, b, where=where, epsilon=epsilon).correlation(epsilon)
