"""On the whole data set each loss is its textbook value, which small batches reach."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special
import scipy.stats

from compjax import losses
from tests.helpers import (
    assert_close,
    assert_settles,
    normal,
    repeat,
    replay,
    settle,
    split,
)

N = 12
A, B = np.asarray(normal(0, N, 3)), np.asarray(normal(1, N, 3))
S, T = A[:, 0], B[:, 0]
LABELS = np.array([1, 0, 0, 1, 0, 1, 0, 0, 1, 0, 0, 1])
GROUPS = np.array([0, 0, 1, 1, 2, 2, 0, 1, 0, 2, 1, 2])
TIMES = np.array([1, 3, 2, 2, 5, 4, 1, 6, 2, 3, 4, 6])
IDS = np.arange(N)
TABLE = {"index": IDS, "size": N}


def test_risk_against_skfolio_and_scipy():
    measures = pytest.importorskip("skfolio.measures")
    correction = (N - 1) / N  # skfolio's estimates are unbiased.
    variance, downside = (
        measures.variance(S) * correction,
        measures.semi_variance(S) * correction,
    )
    assert_close(losses.mean_variance(S, 0.3), 0.3 * variance - measures.mean(S))
    assert_close(losses.sharpe(S), -measures.mean(S) / variance**0.5)
    assert_close(losses.mean_semideviation(S, 2), 2 * downside**0.5 - measures.mean(S))
    assert_close(losses.tilted(S, 0.5), 0.5 * scipy.special.logsumexp(S / 0.5, b=1 / N))


def test_overlap_against_scikit_learn():
    metrics = pytest.importorskip("sklearn.metrics")
    hard, truth = A > 0, (A + B > 0) & [True, True, False]
    hard[:, 2] = False  # A class that is absent.
    flat = truth.ravel(), hard.ravel()
    assert_close(1 - losses.dice(hard, truth), metrics.f1_score(*flat))
    assert_close(1 - losses.f_beta(hard, truth, 2), metrics.fbeta_score(*flat, beta=2))
    assert_close(1 - losses.tversky(hard, truth, 1, 1), metrics.jaccard_score(*flat))
    assert_close(1 - losses.tversky(hard, truth, 1, 0), metrics.precision_score(*flat))
    macro = metrics.f1_score(truth, hard, average="macro", zero_division=0)
    assert_close(1 - losses.dice(hard, truth, class_axis=-1), macro)


def test_fairness_against_direct_computation():
    def gaps(rows):
        means = [S[rows & (group == GROUPS)].mean() for group in range(3)]
        return np.mean([(a - b) ** 2 for a, b in itertools.combinations(means, 2)])

    assert_close(losses.demographic_parity(S, GROUPS, 3), gaps(IDS >= 0))
    assert_close(losses.demographic_parity(S, GROUPS, 5), gaps(IDS >= 0))
    assert_close(
        losses.equalized_odds(S, LABELS, GROUPS, 3),
        gaps(LABELS == 1) + gaps(LABELS == 0),
    )


def test_cox_against_scikit_survival():
    coxph = pytest.importorskip("sksurv.linear_model.coxph")
    w = np.array([0.5, -1, 0.2])
    oracle = coxph.CoxPHOptimizer(
        np.float64(A), LABELS > 0, np.float64(TIMES), np.zeros(3), "breslow"
    )
    found = losses.cox(A @ w, TIMES, LABELS, grid=np.unique(TIMES[LABELS > 0]), size=N)
    assert_close(found, oracle.nlog_likelihood(w) * N / LABELS.sum())


def test_cox_from_single_rows_counts_the_censored():
    times, events = jnp.array([1, 2, 3, 4]), jnp.array([1, 1, 0, 0])

    def loss(scores, rows):
        return losses.cox(scores[rows], times[rows], events[rows], grid=times, size=4)

    expected = 1.242453, np.array([-0.375, -0.208333, 0.291667, 0.291667])
    assert_close(jax.value_and_grad(loss)(jnp.zeros(4), jnp.arange(4)), expected)
    assert_close(
        settle(loss, jnp.zeros(4), split(jnp.arange(4), 1))[:2], expected, atol=3e-3
    )


def test_cox_with_tied_times():
    found = losses.cox(np.zeros(3), [1, 1, 2], [1, 1, 0], grid=np.array([2, 1]), size=3)
    assert_close(found, 1.098612)


@pytest.mark.parametrize("x64", [False, True])
@pytest.mark.parametrize(
    ("times", "grid"),
    [
        (1_700_000_000 + 20 * TIMES, 1_700_000_000 + 20 * TIMES),
        (1_700_000_000 + 20 * TIMES, 1.7e9 + 20 * TIMES - 0.5),
        (np.float32(0.7 * TIMES), 0.7 * TIMES),
        (TIMES, np.r_[-np.inf, TIMES, np.inf]),
    ],
    ids=["Unix times", "and a float grid", "float32 times", "an endless grid"],
)
def test_cox_depends_only_on_the_order_of_the_times(times, grid, x64):
    risk = scipy.special.logsumexp(np.tile(S, (N, 1)), 1, b=TIMES[:, None] <= TIMES)
    with jax.enable_x64(x64):
        found = jax.jit(lambda t: losses.cox(S, t, LABELS, grid=grid, size=N))(times)
    assert_close(float(found), (risk - S)[LABELS > 0].mean())


def test_equal_returns_have_the_gradient_of_their_mean():
    assert_close(jax.grad(losses.mean_semideviation)(jnp.ones(4)), jnp.full(4, -0.25))


def test_a_negative_temperature_damps_an_outlier():
    def loss(w, x):
        return losses.tilted((x - w) ** 2, -2.0)

    x = np.r_[S[1:], 1000].astype(np.float32)
    assert_close(loss(0.0, x), -2 * scipy.special.logsumexp(-(x**2) / 2, b=1 / N))
    assert_close(jax.grad(loss)(1.0, x), jax.grad(loss)(1.0, x[:-1]))
    assert_settles(loss, 1.0, x, 1)


def test_representation_against_closed_forms():
    off, correlation = 1 - np.eye(3), np.corrcoef(A.T, B.T)[:3, 3:]
    barlow = np.sum((1 - np.diag(correlation)) ** 2) + 0.1 * np.sum(
        off * correlation**2
    )
    assert_close(losses.barlow_twins(A, B, 0.1, epsilon=0), barlow)

    hinge = np.mean([np.maximum(1 - np.sqrt(z.var(0) + 1e-4), 0) for z in (A, B)])
    covariance = sum(np.sum(off * np.cov(z.T, bias=True) ** 2) for z in (A, B)) / 3
    assert_close(
        losses.vicreg(A, B, 2, 3, 4),
        2 * np.mean((A - B) ** 2) + 3 * hinge + 4 * covariance,
    )


def test_mine_with_the_best_critic_is_the_mutual_information_of_gaussians():
    rho, (x, noise, other) = 0.8, normal(0, 3, 400_000)

    def critic(y):
        return y**2 / 2 - (y - rho * x) ** 2 / (2 * (1 - rho**2))

    found = -losses.mine(critic(rho * x + 0.6 * noise), critic(other))
    assert_close(found, -np.log(1 - rho**2) / 2, atol=0.02)


@pytest.mark.parametrize("top_k", [1, 2])
def test_load_balance_against_direct_computation(top_k):
    p = scipy.special.softmax(A, 1)
    share = np.bincount(np.argsort(-p)[:, :top_k].ravel(), minlength=3) / (N * top_k)
    assert_close(losses.load_balance(p.reshape(4, 3, 3), top_k), 3 * share @ p.mean(0))


def test_table_losses_against_direct_computation():
    hinge, positive = np.maximum(0.5 - S[:, None] + S, 0)[LABELS > 0] ** 2, LABELS > 0
    precision = hinge[:, positive].sum(1) / hinge.sum(1)
    assert_close(
        losses.average_precision(S, LABELS, margin=0.5, **TABLE), 1 - precision.mean()
    )
    tilted = 2 * np.log(np.exp(hinge[:, ~positive] / 2).mean(1))
    assert_close(losses.partial_auc(S, LABELS, 2, margin=0.5, **TABLE), tilted.mean())
    both_ways = 3 * np.log(np.exp(tilted / 3).mean())
    assert_close(
        losses.two_way_partial_auc(S, LABELS, 2, 3, margin=0.5, **TABLE), both_ways
    )

    softmax = scipy.special.log_softmax(np.c_[T, A], 1)[:, 0]
    assert_close(
        losses.listwise_cross_entropy(T, A, num_items=4, **TABLE), -softmax.mean()
    )
    assert_close(losses.softmax_pool(A, 2, **TABLE), 2 * np.log(np.exp(A / 2).mean(1)))

    z = np.r_[A, B] / np.linalg.norm(np.r_[A, B], axis=1, keepdims=True)
    scores, example, view = z @ z.T, np.r_[IDS, IDS], np.arange(2 * N) // N
    for loss, towers in (
        (losses.global_contrastive, 1),
        (losses.two_tower_contrastive, 2),
    ):
        negative = (example[:, None] != example) & (
            (view[:, None] != view) | (towers == 1)
        )
        crowd = 0.5 * np.log(np.mean(np.exp(scores / 0.5), 1, where=negative))
        assert_close(loss(A, B, 0.5, **TABLE), crowd.mean() - np.diag(scores, N).mean())


def test_cvar_at_its_best_threshold_is_the_mean_of_the_worst():
    values = [losses.cvar(S, threshold, 0.25) for threshold in S]
    assert_close(min(values), np.sort(S)[-3:].mean())


def test_coral_and_pearson_against_numpy_and_scipy():
    gap = np.cov(A.T, bias=True) - np.cov(B.T, bias=True)
    assert_close(losses.coral(A, B), np.linalg.norm(gap) ** 2 / (4 * 3**2))
    assert_close(losses.pearson(S, T), 1 - scipy.stats.pearsonr(S, T).statistic)


def test_auc_margin_is_the_mean_squared_loss_over_pairs():
    pairs = (2 - S[LABELS > 0, None] + S[LABELS == 0]) ** 2
    assert_close(losses.auc_margin(S, LABELS, margin=2), pairs.mean())


def test_attention_pooling_of_single_instances_and_large_logits():
    def loss(w, batch):
        scores, logits = (x.reshape(N, -1) for x in batch)
        return jnp.mean(
            losses.attention_pool(w * scores, 100 + w * logits, **TABLE) ** 2
        )

    def expected(w):
        return jnp.mean((jax.nn.softmax(w * B) * w * A).sum(1) ** 2)

    assert_close(loss(0.7, (A, B)), expected(0.7), rtol=1e-4)
    found = settle(loss, 0.7, (A.T, B.T), passes=300)[:2]
    assert_close(found, jax.value_and_grad(expected)(0.7), rtol=0.02)


def test_a_perfect_ranking_has_no_loss():
    assert_close(losses.average_precision(2.0 * LABELS, LABELS, **TABLE), 0)
    gains = np.array([3, 1]) / (3 + 1 / np.log2(3))
    rivals = np.array([[-9.0, -9], [0, -9]])  # Ranks 1 and 2.
    found = losses.ndcg(
        np.zeros(2), rivals, gains, num_items=3, num_queries=1, index=IDS[:2], size=2
    )
    assert_close(found, 0)


def cases(w, batch):
    """Each loss as a function of ``where``, on scores that depend on ``w``."""
    x, y, labels, groups, times, ids = batch
    a, b = jnp.tanh(x * w), jnp.tanh(y + w)
    s, t, p = a.sum(1), b.sum(1), jax.nn.sigmoid(a.sum(1))
    table, partial = {"index": ids, "size": N}, functools.partial
    lists = {"num_items": 9 + groups, **table}
    return {
        "mean_variance": partial(losses.mean_variance, s),
        "sharpe": partial(losses.sharpe, s),
        "mean_semideviation": partial(losses.mean_semideviation, s),
        "tilted": partial(losses.tilted, s),
        "dice": partial(losses.dice, p, labels),
        "tversky": partial(
            losses.tversky, jax.nn.sigmoid(a), y > 0, 0.2, 0.8, class_axis=1
        ),
        "f_beta": partial(losses.f_beta, p, labels, 2),
        "demographic_parity": partial(losses.demographic_parity, p, groups, 3),
        "equalized_odds": partial(losses.equalized_odds, p, labels, groups, 3),
        "cox": partial(losses.cox, s, times, labels, grid=jnp.arange(7), size=N),
        "barlow_twins": partial(losses.barlow_twins, a, b, 0.5, epsilon=0.01),
        "vicreg": partial(losses.vicreg, a, b, 1, 1, 10),
        "mine": partial(losses.mine, s, t),
        "load_balance": partial(losses.load_balance, jax.nn.softmax(b)),
        "cvar": partial(losses.cvar, s, w[1], 0.25),
        "coral": partial(losses.coral, a, b),
        "pearson": partial(losses.pearson, s, t),
        "auc_margin": partial(losses.auc_margin, p, labels),
        # With tables:
        "average_precision": partial(losses.average_precision, p, labels, **table),
        "partial_auc": partial(losses.partial_auc, p, labels, **table),
        "two_way_partial_auc": partial(losses.two_way_partial_auc, p, labels, **table),
        "global_contrastive": partial(losses.global_contrastive, a, b, 0.5, **table),
        "two_tower_contrastive": partial(
            losses.two_tower_contrastive, a, b, 0.5, **table
        ),
        "listwise_cross_entropy": partial(losses.listwise_cross_entropy, s, b, **lists),
        "ndcg": partial(losses.ndcg, s, b, times / 6, num_queries=5, **lists),
        "attention_pool": lambda where: jnp.sum(
            losses.attention_pool(a, b, where=where, **table) ** 2
        ),
        "softmax_pool": lambda where: jnp.sum(
            losses.softmax_pool(a, where=where, **table) ** 2
        ),
    }


W, DATA = jnp.array([1.0, -0.5, 0.7]), (A, B, LABELS, GROUPS, TIMES, IDS)
NAMES = list(cases(W, DATA))


def as_loss(name):
    return lambda w, batch: cases(w, batch)[name](where=None)


def test_every_loss_has_a_case():
    assert sorted(NAMES) == sorted(losses.__all__)


@pytest.mark.parametrize("name", NAMES)
def test_padding_changes_neither_value_nor_gradient(name):
    padded = jax.tree.map(lambda x: np.concatenate([x, -1 + 0 * x[:3]]), DATA)
    where = np.arange(N + 3) < N

    def with_nan(w):
        case = cases(w, padded)[name]
        if not isinstance(case, functools.partial):
            return case(where)
        first = jnp.where(
            where.reshape(-1, *[1] * (case.args[0].ndim - 1)), case.args[0], np.nan
        )
        return case.func(first, *case.args[1:], where=where, **case.keywords)

    expected = jax.jit(jax.value_and_grad(as_loss(name)))(W, DATA)
    assert_close(jax.jit(jax.value_and_grad(with_nan))(W), expected, atol=1e-5)


@pytest.mark.parametrize("name", NAMES[:18])
def test_single_rows_settle_on_the_full_data_gradient(name):
    assert_settles(as_loss(name), W, DATA, 1, passes=10_000)


@pytest.mark.parametrize("name", NAMES[18:23])
def test_pairs_of_rows_settle_on_the_full_data_loss_and_gradient(name):
    pairs = np.array(list(itertools.combinations(IDS, 2)))
    batches = jax.tree.map(lambda x: x[pairs], DATA)
    found = settle(as_loss(name), W, batches, passes=1000)[:2]
    value, grads = jax.jit(jax.value_and_grad(as_loss(name)))(W, DATA)
    assert_close(found[0], value, rtol=0.01)
    assert_close(found[1], grads, atol=0.02 * float(jnp.linalg.norm(grads)))


@pytest.mark.parametrize("name", NAMES[17:21])
def test_batches_with_no_positive_or_no_negative_are_finite(name):
    order = np.argsort(LABELS, kind="stable")
    batches = repeat(split(jax.tree.map(lambda x: x[order], DATA), 3), 2)
    value, grads, state = replay(as_loss(name), W, batches)
    assert np.isfinite(value).all()
    assert np.isfinite(grads).all()
    assert state.skipped == state.withheld == 0


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (
            lambda: losses.dice(A[:, :1], LABELS),
            r"probabilities \(12, 1\), targets \(12,\)",
        ),
        (lambda: losses.sharpe(S, where=LABELS[:5] > 0), "leading axes"),
        (lambda: losses.tilted(S, 0), "temperature must be above or below 0"),
        (lambda: losses.cox(S, TIMES, LABELS, grid=64, size=N), "n quantiles"),
        (
            lambda: losses.cox(
                S, np.where(IDS == 1, np.nan, TIMES), LABELS, grid=TIMES, size=N
            ),
            "time is NaN",
        ),
        (
            lambda: losses.cox(S, 1.7e9 + TIMES, LABELS, grid=1.7e9 + TIMES, size=N),
            "as integers",
        ),
        (lambda: losses.demographic_parity(S, GROUPS), "below num_groups=2"),
        (
            lambda: losses.cox(S, TIMES, LABELS, grid=np.array([2, 3]), size=N),
            "before the first",
        ),
        (lambda: losses.cvar(S, 0.0, 10), "at most 1"),
        (lambda: losses.cvar(S, S), "must be a scalar"),
        (lambda: losses.load_balance(A, 4), "top_k"),
        (
            lambda: losses.average_precision(S, LABELS, index=IDS[:3], size=N),
            "one id for each",
        ),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_under_jit_a_bad_group_gives_nan():
    assert np.isnan(jax.jit(losses.demographic_parity)(S, GROUPS))
