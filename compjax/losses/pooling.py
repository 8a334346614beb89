"""Pooling over bags of instances that are too large for one batch."""

import jax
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
