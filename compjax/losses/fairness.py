"""Penalties on the gaps between groups' mean scores."""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from compjax._markers.functions import mean
from compjax._markers.kinds import divide
from compjax.losses._inputs import both, prepare, require


def demographic_parity(
    scores: ArrayLike,
    groups: ArrayLike,
    num_groups: int = 2,
    *,
    where: ArrayLike | None = None,
) -> jax.Array:
    """The squared gap between two groups' mean scores, averaged over pairs of groups.

    Args:
        scores: One score for each example, such as a probability.
        groups: Each example's group, from 0 to ``num_groups - 1``.
        num_groups: The number of groups. One with no examples is left out.
        where: A mask over examples.
    """
    where, scores, groups = prepare(where, 1, scores=scores, groups=groups)
    message = f"groups must be whole numbers below num_groups={num_groups}, from 0."
    members = jnp.clip(jnp.floor(groups), 0, num_groups - 1)
    scores = require(members == groups, scores, message)
    members = both(where, members[:, None] == jnp.arange(num_groups)[None])
    means = mean(jnp.broadcast_to(scores[:, None], members.shape), 0, where=members)
    present = mean(members, 0) > 0
    pairs = jnp.triu(present[:, None] & present[None], 1)
    return divide(
        jnp.sum((means[:, None] - means[None]) ** 2, where=pairs), pairs.sum()
    )


def equalized_odds(
    scores: ArrayLike,
    labels: ArrayLike,
    groups: ArrayLike,
    num_groups: int = 2,
    *,
    where: ArrayLike | None = None,
) -> jax.Array:
    """`demographic_parity` among the positives, plus that among the negatives.

    A label above 0 is positive.
    """
    where, scores, labels = prepare(where, 1, scores=scores, labels=labels)
    positives, negatives = (
        demographic_parity(scores, groups, num_groups, where=both(where, chosen))
        for chosen in (labels > 0, labels <= 0)
    )
    return positives + negatives
