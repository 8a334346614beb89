"""Ready objectives, each a few lines over the markers.

Called on the whole data set, each gives its textbook value. Examples lie along the
first axis. ``where`` is a boolean mask over the leading axes, and what it leaves out
may be anything, NaN included. docs/losses.md says when each is the wrong choice.
"""

from compjax.losses.contrastive import global_contrastive, two_tower_contrastive
from compjax.losses.fairness import demographic_parity, equalized_odds
from compjax.losses.overlap import dice, f_beta, tversky
from compjax.losses.pooling import attention_pool, softmax_pool
from compjax.losses.ranking import (
    auc_margin,
    average_precision,
    listwise_cross_entropy,
    ndcg,
    partial_auc,
    two_way_partial_auc,
)
from compjax.losses.representation import barlow_twins, coral, mine, pearson, vicreg
from compjax.losses.risk import cvar, mean_semideviation, mean_variance, sharpe, tilted
from compjax.losses.routing import load_balance
from compjax.losses.survival import cox

__all__ = [
    "attention_pool",
    "auc_margin",
    "average_precision",
    "barlow_twins",
    "coral",
    "cox",
    "cvar",
    "demographic_parity",
    "dice",
    "equalized_odds",
    "f_beta",
    "global_contrastive",
    "listwise_cross_entropy",
    "load_balance",
    "mean_semideviation",
    "mean_variance",
    "mine",
    "ndcg",
    "partial_auc",
    "pearson",
    "sharpe",
    "softmax_pool",
    "tilted",
    "tversky",
    "two_tower_contrastive",
    "two_way_partial_auc",
    "vicreg",
]
