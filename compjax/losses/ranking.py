"""Ranking objectives. In most, each example has its own mean over all the others.

"Ranked above" is relaxed to the squared hinge ``max(margin - lead, 0) ** 2``.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from compjax._markers.functions import logmeanexp, mean, moments
from compjax._markers.rates import Rate
from compjax.losses._inputs import both, others, positive, prepare


def _hinge(scores: jax.Array, rivals: jax.Array, margin: float) -> jax.Array:
    positive(margin=margin)
    return jax.nn.relu(margin - (scores[:, None] - rivals)) ** 2


def average_precision(
    scores: ArrayLike,
    labels: ArrayLike,
    *,
    index: ArrayLike,
    size: int,
    margin: float = 1.0,
    where: ArrayLike | None = None,
    rate: Rate | None = None,
) -> jax.Array:
    """One minus the smoothed average precision (Qi et al., 2021).

    A positive's precision is the sum of its hinges with the positives, over the sum of
    those with all examples. Both include itself.

    Args:
        scores: One for each example, best bounded, as by a sigmoid.
        labels: Above 0 for a positive. A batch need not have any.
        index: The examples' ids.
        size: The number of examples in the data set.
        margin: The lead at which a pair stops counting.
        where: A mask over examples.
        rate: The table's own rate.
    """
    where, scores, labels = prepare(where, 1, scores=scores, labels=labels)
    relevant = both(where, labels > 0)
    above = _hinge(scores, scores[None], margin)
    above = jnp.stack([above * relevant[None], above], 1)
    pairs = both(relevant, others(index, len(scores), where))[:, None]
    # Its own hinge is known. Sampling it would weigh it by 1/batch, not by 1/size.
    ranks = margin**2 + (size - 1) * mean(
        above, 2, where=pairs, index=index, size=size, rate=rate
    )
    return mean(1 - ranks[:, 0] / ranks[:, 1], where=relevant)


def auc_margin(
    scores: ArrayLike,
    labels: ArrayLike,
    *,
    margin: float = 1.0,
    where: ArrayLike | None = None,
) -> jax.Array:
    """Both classes' variances, plus the squared hinge of the lead of their means.

    It is the AUC margin loss (Yuan et al., 2021), with its three auxiliary variables
    at their optimum. It needs no table. The arguments are those of `average_precision`.
    """
    positive(margin=margin)
    where, scores, labels = prepare(where, 1, scores=scores, labels=labels)
    (high, above), (low, below) = (
        moments(scores, where=both(where, x)) for x in (labels > 0, labels <= 0)
    )
    return above + below + jax.nn.relu(margin - (high - low)) ** 2


def _against_hard_negatives(
    scores: ArrayLike,
    labels: ArrayLike,
    temperature: float,
    margin: float,
    where: ArrayLike | None,
    **table: Any,
) -> tuple[jax.Array, jax.Array]:
    """Each example's tilted hinge over the negatives, and which rows have one."""
    positive(temperature=temperature)
    where, scores, labels = prepare(where, 1, scores=scores, labels=labels)
    pairs = both(where, labels > 0)[:, None] & both(where, labels <= 0)[None]
    hinges = _hinge(scores, scores[None], margin) / temperature
    return temperature * logmeanexp(hinges, 1, where=pairs, **table), pairs.any(1)


def partial_auc(
    scores: ArrayLike,
    labels: ArrayLike,
    temperature: float = 1.0,
    *,
    index: ArrayLike,
    size: int,
    margin: float = 1.0,
    where: ArrayLike | None = None,
    rate: Rate | None = None,
) -> jax.Array:
    """A surrogate for the AUC at low false-positive rates (Zhu et al., 2022).

    It is the mean over positives of the `tilted` hinge over the negatives. A lower
    ``temperature`` means a lower rate. The rest is as for `average_precision`.
    """
    losses, relevant = _against_hard_negatives(
        scores, labels, temperature, margin, where, index=index, size=size, rate=rate
    )
    return mean(losses, where=relevant)


def two_way_partial_auc(
    scores: ArrayLike,
    labels: ArrayLike,
    temperature: float = 1.0,
    positive_temperature: float = 1.0,
    *,
    index: ArrayLike,
    size: int,
    margin: float = 1.0,
    where: ArrayLike | None = None,
    rate: Rate | None = None,
) -> jax.Array:
    """`partial_auc` at high true-positive rates too: it tilts over the positives."""
    positive(positive_temperature=positive_temperature)
    losses, relevant = _against_hard_negatives(
        scores, labels, temperature, margin, where, index=index, size=size, rate=rate
    )
    return positive_temperature * logmeanexp(
        losses / positive_temperature, where=relevant
    )


def _lists(scores: ArrayLike, rivals: ArrayLike, where: ArrayLike | None) -> Any:
    """The masks of the rivals and of the rows, then the scores and the rivals."""
    pairs, rivals = prepare(where, 2, rivals=rivals)
    rows = None if pairs is None else pairs.any(1)
    _, scores, _ = prepare(rows, 1, scores=scores, rows_of_rivals=rivals[:, 0])
    return pairs, rows, scores, rivals


def listwise_cross_entropy(
    scores: ArrayLike,
    rivals: ArrayLike,
    *,
    num_items: ArrayLike,
    index: ArrayLike,
    size: int,
    where: ArrayLike | None = None,
    rate: Rate | None = None,
) -> jax.Array:
    """Minus the log-softmax of a relevant item within its query's whole list.

    Each row is a pair of a query and an item that is relevant to it.

    Args:
        scores: The relevant items' scores.
        rivals: Of shape ``(rows, samples)``: the scores of the query's other items,
            relevant or not, sampled uniformly.
        num_items: The length of the whole list, or one length for each row.
        index: The pairs' ids.
        size: The number of pairs in the data set.
        where: A mask over rows, or over their rivals too.
        rate: The table's own rate.
    """
    pairs, rows, scores, rivals = _lists(scores, rivals, where)
    crowd = logmeanexp(rivals, 1, where=pairs, index=index, size=size, rate=rate)
    return mean(
        jax.nn.softplus(crowd + jnp.log(_rivals_in_all(num_items, rows)) - scores),
        where=rows,
    )


def ndcg(
    scores: ArrayLike,
    rivals: ArrayLike,
    gains: ArrayLike,
    *,
    num_items: ArrayLike,
    num_queries: int,
    index: ArrayLike,
    size: int,
    margin: float = 1.0,
    where: ArrayLike | None = None,
    rate: Rate | None = None,
) -> jax.Array:
    """One minus the smoothed NDCG, averaged over queries (Qiu et al., 2022).

    An item's rank is 1 plus the sum of its hinges with the rest of its list. The other
    arguments are those of `listwise_cross_entropy`.

    Args:
        gains: Each row's gain, such as ``2**grade - 1``, over its query's ideal DCG.
        num_queries: The number of queries in the data set.
        margin: The lead at which a pair stops counting.
    """
    positive(num_queries=num_queries)
    pairs, rows, scores, rivals = _lists(scores, rivals, where)
    _, scores, gains = prepare(rows, 1, scores=scores, gains=gains)
    above = mean(
        _hinge(scores, rivals, margin),
        1,
        where=pairs,
        index=index,
        size=size,
        rate=rate,
    )
    ranks = 1 + _rivals_in_all(num_items, rows) * above
    return 1 - size / num_queries * mean(gains / jnp.log2(1 + ranks), where=rows)


def _rivals_in_all(num_items: ArrayLike, rows: jax.Array | None) -> jax.Array:
    count = jnp.asarray(num_items) - 1
    return count if rows is None else jnp.where(rows, count, 1)
