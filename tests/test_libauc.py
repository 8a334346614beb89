"""The table losses' gradients against LibAUC's, on the whole data with gamma 1.

`make test-libauc` runs these in LibAUC's own environment.
"""

import importlib.util

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from benchmarks.libauc_losses import load
from compjax import losses
from tests.helpers import assert_close, pick, replay, split
from tests.test_losses import IDS, LABELS, TABLE, A, B, N, S

if not importlib.util.find_spec("libauc"):
    pytest.skip("needs LibAUC", allow_module_level=True)
torch = pytest.importorskip("torch")

Y, INDEX = torch.tensor(LABELS), torch.tensor(IDS)
POSITIVE = LABELS > 0


def assert_same_gradient(ours, theirs, x, scale=1.0):
    """``scale`` is the constant by which LibAUC's normalisation differs."""
    tensor = torch.tensor(x, requires_grad=True)
    theirs(tensor).backward()
    expected = scale * tensor.grad.numpy()
    assert np.abs(expected).max() > 1e-3
    assert_close(jax.grad(ours)(x), expected, atol=1e-5)
    _, grads, _ = replay(lambda x, _: ours(x), x, split(IDS, N), warmup_steps=0)
    assert_close(pick(grads, 0), expected, atol=1e-5)


def test_average_precision():
    theirs = load("auc").AveragePrecisionLoss(N, gamma=1.0, margin=0.7)
    assert_same_gradient(
        lambda s: losses.average_precision(s, LABELS, margin=0.7, **TABLE),
        lambda s: theirs(s, Y, INDEX),
        S,
    )


def test_partial_auc():
    theirs = load("auc").pAUC_DRO_Loss(N, gamma=1.0, Lambda=2.0)
    assert_same_gradient(
        lambda s: losses.partial_auc(s, LABELS, 2.0, **TABLE),
        lambda s: theirs(s, Y, INDEX),
        S,
    )


def test_two_way_partial_auc():
    theirs = load("auc").tpAUC_KL_Loss(N, tau=3.0, Lambda=2.0, gammas=(1.0, 1.0))
    assert_same_gradient(
        lambda s: losses.two_way_partial_auc(s, LABELS, 2.0, 3.0, **TABLE),
        lambda s: theirs(s, Y, INDEX),
        S,
    )


def test_a_second_step_at_gamma_one_half():
    """Their rows start at 0, so it takes gamma 1 to match our first visit."""
    theirs = load("auc").pAUC_DRO_Loss(N, gamma=1.0, Lambda=2.0)
    theirs(torch.tensor(A[:, 1]), Y, INDEX)
    theirs.gamma, scores = 0.5, torch.tensor(S, requires_grad=True)
    theirs(scores, Y, INDEX).backward()

    def ours(s, offset):
        return losses.partial_auc(s + offset, LABELS, 2.0, rate=0.5, **TABLE)

    grads = replay(ours, S, np.stack([A[:, 1] - S, 0 * S]))[1][1]
    assert_close(grads, scores.grad.numpy(), atol=1e-5)


def test_listwise_cross_entropy():
    """Column 0 is the relevant item. LibAUC sums over a list, which must include it."""
    theirs = load("ranking").ListwiseCELoss(N, num_pos=1, gamma=1.0)
    assert_same_gradient(
        lambda x: losses.listwise_cross_entropy(
            x[:, 0], x[:, 1:], num_items=3, **TABLE
        ),
        lambda x: theirs(torch.cat([x[:, :1], x], 1), {"user_item_id": INDEX[:, None]}),
        A,
        scale=1 / 3,
    )


def test_ndcg():
    theirs = load("ranking").NDCGLoss(N, num_user=N, num_item=3, num_pos=1, gamma0=1.0)
    grades, ideal = 1 + IDS % 3, 2.0 + IDS % 2
    batch = {
        "rating": torch.tensor(grades)[:, None],
        "num_pos_items": torch.ones(N),
        "ideal_dcg": torch.tensor(ideal),
        "user_id": INDEX,
        "user_item_id": INDEX[:, None],
    }
    gains = (2.0**grades - 1) / ideal
    assert_same_gradient(
        lambda x: losses.ndcg(
            x[:, 0], x[:, 1:], gains, num_items=3, num_queries=N, **TABLE
        ),
        lambda x: theirs(x, batch),
        A,
    )


def test_contrastive_with_one_tower():
    theirs = load("contrastive").GCLoss_v1(N, tau=0.5, gamma=1.0)
    assert_same_gradient(
        lambda z: losses.global_contrastive(*z, 0.5, **TABLE),
        lambda z: theirs(*z, INDEX),
        np.stack([A, B]),
        scale=1 / 2,
    )


def test_contrastive_with_two_towers():
    theirs = load("contrastive").GCLoss_v2(N, tau=0.5, gamma=1.0)
    assert_same_gradient(
        lambda z: losses.two_tower_contrastive(*z, 0.5, **TABLE),
        lambda z: theirs(*torch.nn.functional.normalize(z, dim=2), INDEX)[0],
        np.stack([A, B]),
        scale=1 / (N - 1),
    )


def test_softmax_pooling():
    """With its dual variables at 0, MIDAM is each class's mean squared pooled score."""
    theirs = load("mil").MIDAM_softmax_pooling_loss(N, tau=0.5, gamma=1.0)

    def ours(x):
        squares = losses.softmax_pool(x, 0.5, **TABLE) ** 2
        return jnp.mean(squares, where=POSITIVE) + jnp.mean(squares, where=~POSITIVE)

    assert_same_gradient(
        ours, lambda x: theirs(torch.exp(x / 0.5).mean(1), Y, INDEX), A
    )


def test_auc_margin():
    """With its auxiliary variables at their optimum, and less its factor p (1 - p)."""
    theirs, p = load("auc").AUCMLoss(margin=2.0), POSITIVE.mean()
    high, low = S[POSITIVE].mean(), S[~POSITIVE].mean()
    for variable, value in (
        (theirs.a, high),
        (theirs.b, low),
        (theirs.alpha, 2 - high + low),
    ):
        variable.data.fill_(float(value))
    assert_same_gradient(
        lambda s: losses.auc_margin(s, LABELS, margin=2.0),
        lambda s: theirs(s, Y),
        S,
        scale=1 / (p * (1 - p)),
    )


def test_attention_pooling():
    theirs = load("mil").MIDAM_attention_pooling_loss(N, gamma=1.0)

    def ours(x):
        squares = jax.nn.sigmoid(losses.attention_pool(*x, **TABLE)) ** 2
        return jnp.mean(squares, where=POSITIVE) + jnp.mean(squares, where=~POSITIVE)

    def means(scores, logits):
        return (logits.exp() * scores).mean(1), logits.exp().mean(1)

    assert_same_gradient(ours, lambda x: theirs(means(*x), Y, INDEX), np.stack([A, B]))
