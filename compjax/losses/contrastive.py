"""Contrastive losses with the whole data set as negatives (Yuan et al., 2022)."""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from compjax._markers.functions import logmeanexp, mean
from compjax._markers.rates import Rate
from compjax.losses._inputs import mask, others, positive, prepare


def two_tower_contrastive(
    a: ArrayLike,
    b: ArrayLike,
    temperature: float = 0.1,
    *,
    index: ArrayLike,
    size: int,
    where: ArrayLike | None = None,
    rate: Rate | None = None,
) -> jax.Array:
    """``temperature * logmeanexp(negatives / temperature) - positive``, as for CLIP.

    Scores are cosine similarities. An embedding's negatives are all other examples'
    embeddings from the other tower. The loss is the mean over examples and towers.

    Args:
        a: Embeddings from one tower, of shape ``(examples, features)``.
        b: The same examples' embeddings from the other.
        temperature: Lower puts more weight on the hardest negatives.
        index: The examples' ids.
        size: The number of examples in the data set.
        where: A mask over examples.
        rate: The table's own rate.
    """
    return _contrastive(a, b, temperature, index, size, where, rate, one_tower=False)


def global_contrastive(
    a: ArrayLike,
    b: ArrayLike,
    temperature: float = 0.1,
    *,
    index: ArrayLike,
    size: int,
    where: ArrayLike | None = None,
    rate: Rate | None = None,
) -> jax.Array:
    """`two_tower_contrastive` for two views through one tower, as for SimCLR.

    Both views of every other example are negatives.
    """
    return _contrastive(a, b, temperature, index, size, where, rate, one_tower=True)


def _contrastive(
    a: ArrayLike,
    b: ArrayLike,
    temperature: float,
    index: ArrayLike,
    size: int,
    where: ArrayLike | None,
    rate: Rate | None,
    one_tower: bool,
) -> jax.Array:
    positive(temperature=temperature)
    _, a, b = prepare(where, 2, a=a, b=b)
    rows = mask(where, a.shape[:1])
    a, b = (z * jax.lax.rsqrt(jnp.sum(z * z, 1, keepdims=True) + 1e-24) for z in (a, b))
    across = a @ b.T
    blocks = [[across, across.T]] + ([[a @ a.T, b @ b.T]] if one_tower else [])
    scores = jnp.stack(
        [jnp.stack(block, 1) for block in blocks], 2
    )  # row, view, block, column
    negative = others(index, len(a), rows)[:, None, None]
    crowd = logmeanexp(
        scores / temperature, (2, 3), where=negative, index=index, size=size, rate=rate
    )
    return mean(temperature * crowd.mean(1) - jnp.sum(a * b, 1), where=rows)
