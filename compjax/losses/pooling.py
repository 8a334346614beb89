"""Pooling over bags of instances that are too large for one batch."""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from compjax._markers.functions import logmeanexp
from compjax._markers.rates import Rate
from compjax.losses._inputs import positive, prepare


def softmax_pool(
    scores: ArrayLike,
    temperature: float = 1.0,
    *,
    index: ArrayLike,
    size: int,
    where: ArrayLike | None = None,
    rate: Rate | None = None,
) -> jax.Array:
    """Each bag's smooth maximum, ``temperature * logmeanexp(scores / temperature)``.

    Unlike the losses, it returns one score for each bag. Pass those to any loss.

    Args:
        scores: Of shape ``(bags, instances)``, sampled uniformly from each bag.
        temperature: Low gives the maximum, and high the mean.
        index: The bags' ids.
        size: The number of bags in the data set.
        where: A mask over bags, or over their instances too.
        rate: The table's own rate.
    """
    positive(temperature=temperature)
    where, scores = prepare(where, 2, scores=scores)
    return temperature * logmeanexp(
        scores / temperature, 1, where=where, index=index, size=size, rate=rate
    )


def attention_pool(
    scores: ArrayLike,
    logits: ArrayLike,
    *,
    index: ArrayLike,
    size: int,
    where: ArrayLike | None = None,
    rate: Rate | None = None,
) -> jax.Array:
    """Each bag's ``sum(softmax(logits) * scores)`` (Ilse et al., 2018).

    ``logits`` has the shape of ``scores``. The rest is as for `softmax_pool`.
    """
    where, scores, logits = prepare(where, 2, scores=scores, logits=logits)
    # A score is sinh(x) for this x, so all three means stay in the log domain.
    x = jnp.arcsinh(scores)
    terms = jnp.stack([logits + x, logits - x, logits], 1)
    where = None if where is None else where[:, None]
    means = logmeanexp(terms, 2, where=where, index=index, size=size, rate=rate)
    up, down, total = jnp.unstack(means, axis=1)
    return (jnp.exp(up - total) - jnp.exp(down - total)) / 2
