"""A loss gives the full-data answer, or an error with its line and a remedy."""

import jax
import jax.numpy as jnp
import optax
import pytest
from jax import lax

import compjax
from tests import programs
from tests.helpers import X, assert_close, normal, settle, split, squared_gap

HALVES = [X[:2], X[2:]]
W, DATA = jnp.eye(4) + normal(1, 4, 4) / 4, normal(2, 12, 4)


def init(loss, params, batch):
    return jax.eval_shape(compjax.gradient_estimator(loss).init, params, batch)


def refused(loss, *words):
    line = loss.__code__.co_firstlineno
    pattern = "".join(f"(?=.*{x})" for x in (f"test_rows.py:{line}", *words))
    return pytest.raises(ValueError, match=pattern)


@pytest.mark.parametrize("rows", [1, 2])
@pytest.mark.parametrize(
    "loss",
    [
        lambda w, x: (jnp.mean(w * x) - 6) ** 2,
        lambda w, x: compjax.mean((w * x - jnp.mean(w * x)) ** 2),
        lambda w, x: jnp.mean(w * x) * jnp.mean(x),
        lambda w, x: jnp.mean(w * x) / jnp.mean(x > 2),
        lambda w, x: jnp.mean(w * x) / jnp.mean(x**2) ** 0.5,
        lambda w, x: jnp.mean(w * jnp.tanh(x / x.mean())),
        lambda w, x: (x @ (w * x) / len(x)) ** 2,
        lambda w, x: jax.nn.logmeanexp(w * x / 4),
        lambda w, x: jnp.mean(w * x) ** 2 / x[0].size,
        lambda w, x: jnp.sum(w * x * x) / x.sum() / x.sum() * len(x),
        lambda w, x: lax.cond(jnp.mean(w * x) > 2, jnp.sin, jnp.cos, w),
    ],
)
def test_an_unmarked_mean_is_refused_and_both_remedies_work(loss, rows):
    with refused(loss, "compjax.per_batch", "compjax.mark"):
        init(loss, 1.0, X[:rows])
    with refused(loss):
        compjax.evaluate(loss, 1.0, split(X, rows))
    init(compjax.per_batch(loss), 1.0, X[:rows])
    assert_close(
        compjax.evaluate(compjax.mark(loss), 1.0, split(X, rows)), loss(1.0, X)
    )


@pytest.mark.parametrize(
    "name", [k for k in programs.MEANS if k not in ("marker", "track")]
)
def test_every_way_to_write_a_mean_is_noticed(name):
    with pytest.raises(ValueError, match=r"programs.py:\d+.*compjax.mark"):
        init(programs.program([(programs.MEANS[name], "jit")]), W, DATA[:1])


@pytest.mark.parametrize(
    "loss",
    [
        lambda w, x: jnp.mean(w * x) + w**2,
        lambda w, x: jnp.sum(w * x) + w**2,
        lambda w, x: w * jnp.mean(x) * compjax.mean(w * x),
        lambda w, x: jnp.mean(w * x, where=x > 1),
        lambda w, x: jnp.sum(w * x * (x > 1)) / jnp.maximum((x > 1).sum(), 1),
        lambda w, x: jnp.sum(w * x * (x > 1)) * (1 / ((x > 1).sum() + 1e-8)),
        lambda w, x: jnp.sum(w * x**2 * (x / x.sum())),
        lambda w, x: jnp.where(x == 1, 0, w * x).sum() / jnp.count_nonzero(x - 1),
        lambda w, x: jnp.nanmean(jnp.where(x > 1, w * x, jnp.nan)),
        lambda w, x: jnp.nan_to_num((w * x * x).sum() / jnp.clip(x.sum(), 1, 1e9)),
        lambda w, x: jnp.sum(w * x * x) * jnp.reciprocal(x.sum()),
        lambda w, x: jnp.sum(w * x) / jnp.maximum(len(x), 1),
        lambda w, x: optax.losses.ranking_softmax_loss(
            w * x[:, None] * X, x[:, None] * X
        ),
        lambda w, x: jnp.average(jnp.sin(w * x), weights=x),
        lambda w, x: jnp.where((x > 0).any(), jnp.mean(w * x), 0),
        lambda w, x: compjax.losses.mine(w * x * x, w * x * jnp.roll(x, 1)),
        lambda w, x: compjax.mean(w * x, where=jnp.arange(len(x)) < 3) ** 2,
        lambda w, x: compjax.mean(jnp.sin(w * x.reshape(2, -1))) ** 2,
        lambda w, x: compjax.mean(lax.map(jnp.sin, w * x, batch_size=2)) ** 2,
    ],
)
def test_what_needs_no_marker_in_training(loss):
    estimator = compjax.gradient_estimator(loss, rate=1)
    grads = jax.jit(estimator.value_and_grad)(1.0, X, estimator.init(1.0, X))[1]
    assert_close(grads, jax.jit(jax.grad(loss))(1.0, X))


@pytest.mark.parametrize("rows", [1, 4])
def test_rows_are_told_from_keys_state_and_weights_of_the_same_length(rows):
    def loss(mean, w, batch):
        x, key, averages, (first, last), table, mix = batch
        h = x @ w + table[x.argmax(1)] + jax.random.normal(key, x.shape)
        h = jnp.tanh((h - mean(h, 0) + averages) @ first.T) @ last.T
        return jax.nn.logsumexp(h, 1).mean() * jax.nn.softmax(mix)[0]

    batch = DATA[:rows], jax.random.PRNGKey(0), X, (W, W), W, X[:3]
    init(lambda *args: loss(compjax.mean, *args), W, batch)
    with pytest.raises(ValueError, match="unmarked"):
        init(lambda *args: loss(jnp.mean, *args), W, batch)


def test_time_may_come_first():
    def loss(w, rewards):
        returns = lax.scan(lambda g, r: (g := r + g / 2, g), 0 * rewards[0], rewards)[1]
        return jnp.mean(jnp.sin(w * compjax.standardize(returns, (0, 1))))

    assert len(init(loss, 1.0, DATA).estimates) == 1


def test_a_recurrent_network_may_have_time_first():
    def loss(w, x):
        step = lambda h, u: (h := jnp.tanh(h @ w + u), h)  # noqa: E731
        return jnp.mean(lax.scan(step, jnp.zeros(x.shape[1:]), x @ w)[1] ** 2)

    assert not init(loss, W, normal(0, 5, 2, 4)).estimates


@pytest.mark.parametrize(
    "loss",
    [
        lambda w, b: compjax.mean(b[0] @ w) ** 2 + jnp.mean((b[0] @ w).mean(0) ** 2),
        lambda w, b: compjax.mean(b[0] @ w) ** 2 + jnp.mean((b[0] @ w).max(0)),
        lambda w, b: jnp.mean(b[0] @ w) / b[1].mean(),
        lambda w, b: jnp.mean((b[0] @ w) ** 2) / b[1].var(),
        lambda w, b: jnp.var((b[0] + jnp.roll(b[0], 1, 0)) @ w),
    ],
)
def test_no_other_axis_or_leaf_hides_the_rows(loss):
    with refused(loss):
        init(loss, W, (normal(0, 4, 5, 4), X))


def test_a_batch_may_hold_weights_and_no_rows():
    def fake(w, batch):
        return jnp.mean(jnp.tanh(jax.random.normal(batch[0], (8, 4)) @ batch[1]) @ w)

    def nearest(w, batch):
        codes = batch[1] / jnp.linalg.norm(batch[1], axis=1, keepdims=True)
        return (((batch[0] @ w)[:, None] - codes) ** 2).sum(-1).min(1).mean()

    assert not init(fake, W, (jax.random.key(0), W)).estimates
    assert not init(nearest, W, (DATA[:2], DATA)).estimates


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_keras_loss_is_a_plain_mean():
    squared = pytest.importorskip("keras").losses.MeanSquaredError()

    def loss(w, x):
        return squared(x, x @ w)

    assert not init(loss, W, DATA[:1]).estimates
    assert_close(compjax.evaluate(loss, W, split(DATA, 2)), loss(W, DATA))


def test_a_loss_that_is_tied_to_its_batch_size_is_still_examined():
    def loss(w, x):
        return jnp.mean(w * x.reshape(4, 1)) ** 2

    with pytest.raises(ValueError, match="unmarked"):
        init(loss, 1.0, X)


def micro_batches(w, x):
    return lax.scan(lambda s, x: (s + squared_gap(w, x), 0), 0.0, x.reshape(2, -1))[0]


@pytest.mark.parametrize("wrap", [lambda f: f, compjax.mark])
@pytest.mark.parametrize(
    "loss",
    [
        lambda w, x: compjax.logmeanexp(w * x[:, None] * x, 1).mean(),
        lambda w, x: compjax.logmeanexp(w * x[:, None] * X[:3], 1).mean(),
        lambda w, x: jax.vmap(lambda row: compjax.mean(w * row) ** 2)(x).mean(),
        lambda w, x: lax.map(lambda row: compjax.mean(w * row) ** 2, x).mean(),
        lambda w, x: (compjax.mean(w * x.reshape(2, -1), 1) ** 2).mean(),
        lambda w, x: optax.microbatch(lambda x: squared_gap(w, x), 0, 2)(x),
        micro_batches,
    ],
)
def test_a_marker_that_sees_a_part_of_the_batch(loss, wrap):
    with pytest.raises(ValueError, match=r"\.py:\d+.*(MultiSteps|per_batch)"):
        init(wrap(loss), 1.0, X)


def test_a_markers_value_may_pass_through_a_ref():
    def loss(w, x):
        ref = jax.new_ref(jnp.zeros(()))
        jax.jit(lambda ref: ref.addupdate(compjax.mean(w * x)))(ref)
        return compjax.mean((w * x - ref[...]) ** 2) + (ref[...] - 6) ** 2

    assert_close(compjax.exact_value_and_grad(loss, 1.0, HALVES), (12.5, -11))
    assert_close(settle(loss, 1.0, split(X, 1))[1], -11, rtol=1e-2)


def test_bessels_correction():
    def loss(w, x):
        return (compjax.moments(w * x)[1] * len(x) / (len(x) - 1) - 1) ** 2

    for call in (
        lambda: init(loss, 1.0, X),
        lambda: compjax.evaluate(loss, 1.0, HALVES),
    ):
        with pytest.raises(ValueError, match=r"number of rows, at test_rows.py.*mark"):
            call()
    assert compjax.diagnose(loss, 1.0, HALVES).unmarked
    assert_close(compjax.evaluate(compjax.mark(loss), 1.0, HALVES), (14 / 3 - 1) ** 2)


@pytest.mark.parametrize(
    "loss",
    [
        lambda w, x: jnp.mean(w * x) ** 2 + 1e7,
        lambda w, x: jnp.sum(w * x),
        lambda w, x: jnp.mean(w * x, where=x > 1),
        lambda w, x: compjax.mean(w * x) + w / len(x),
        lambda w, x: compjax.mean(w * x) * len(x),
    ],
)
def test_the_exact_passes_forgive_nothing(loss):
    with refused(loss, "compjax.mark"):
        compjax.evaluate(loss, 1.0, HALVES)
    assert_close(compjax.evaluate(compjax.mark(loss), 1.0, HALVES), loss(1.0, X))


def test_clearing_jaxs_caches_clears_the_exact_passes():
    def loss(w, x):
        return scale * compjax.mean(w * x)

    scale = 1
    assert_close(compjax.evaluate(loss, 1.0, HALVES), 3)
    scale = 2
    jax.clear_caches()
    assert_close(compjax.evaluate(loss, 1.0, HALVES), 6)


def test_a_batch_norm_subclass_that_convert_cannot_mark():
    nn = pytest.importorskip("flax.linen")

    class Own(nn.BatchNorm):
        def __call__(self, x):
            return jax.nn.standardize(x, 0)

    def loss(w, x):
        return jnp.sin(compjax.linen.convert(Own()).apply({}, w * x)).mean()

    with pytest.raises(ValueError, match=r"test_rows.py:\d+ is unmarked"):
        init(loss, 1.0, X)
    assert len(init(compjax.mark(loss), 1.0, X).estimates) == 2


@pytest.mark.parametrize("common", [True, False])
def test_diagnose_says_when_an_estimate_averages_over_draws(common):
    def loss(w, batch):
        x, key = batch
        noise = jax.random.normal(key, () if common else x.shape)
        return compjax.mean(jnp.cos(w * x * noise)) ** 2

    batches = list(zip(HALVES, jax.random.split(jax.random.key(0)), strict=True))
    verdict = compjax.diagnose(loss, 1.0, batches, steps=2).verdict
    assert ("averages over the draws" in verdict) == common


def test_a_select_that_only_looks_like_a_mapped_cond():
    def loss(w, x):
        level = compjax.mean(lax.select(x > 2, w * x, lax.stop_gradient(w * x)))
        return jax.vmap(lambda r: lax.cond(r > 2, lambda: r * level, lambda: -r))(
            x
        ).mean()

    found = compjax.exact_value_and_grad(loss, 1.0, HALVES)
    assert_close(found, jax.value_and_grad(loss)(1.0, X))
