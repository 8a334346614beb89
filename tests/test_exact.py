"""The exact passes, against one call on all the data."""

import dataclasses
import gc

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import compjax
from compjax._exact.kernel import Kernel
from tests.helpers import (
    X,
    assert_close,
    normal,
    pick,
    replay,
    split,
    squared_gap,
    values,
)
from tests.test_gradients import LEVELS, levels


class Loader:
    """Slices of the data, with a count of the passes."""

    def __init__(self, data, sizes):
        self.data, self.stops, self.passes = data, np.cumsum(sizes), 0

    def __iter__(self):
        self.passes += 1
        for first, stop in zip([0, *self.stops], self.stops, strict=False):
            yield pick(self.data, slice(first, stop))


def nested(nesting, outermost=compjax.mean):
    def loss(weights, batch):
        h, mask = batch
        for (level, masked), w in zip(nesting, weights, strict=False):
            h = LEVELS[level](jnp.tanh(h @ w), mask[:, None] if masked else None)
        return outermost(jnp.sin(h @ weights[-1]))

    return loss


WEIGHTS = jnp.eye(2) + normal(0, 7, 2, 2) / 2
DATA = normal(1, 12, 2), np.array([1, 1, 0, 1, 0, 0, 0, 0, 0, 0, 1, 1], bool)


def assert_exact(loss, params, batches, data):
    expected = jax.jit(jax.value_and_grad(loss))(params, data)
    assert_close(compjax.evaluate(loss, params, batches), expected[0], atol=2e-6)
    assert_close(
        compjax.exact_value_and_grad(loss, params, batches), expected, atol=1e-5
    )


@settings(max_examples=3)
@given(nesting=st.lists(levels, min_size=2, max_size=5))
def test_generated_nestings_on_ragged_batches(nesting):
    assert_exact(nested(nesting), WEIGHTS, Loader(DATA, [5, 5, 2]), DATA)


@pytest.mark.parametrize(
    ("markers", "marked"), [(0, False), (0, True), (5, True), (6, False)]
)
def test_passes_and_traces_are_as_few_as_can_be(markers, marked):
    nesting = [(name, i % 2) for i, name in enumerate([*LEVELS, "standardize"])][
        :markers
    ]
    inner, traces = nested(nesting, compjax.mean if marked else jnp.mean), []

    def loss(weights, batch):
        traces.append(len(batch[0]))
        return inner(weights, batch)

    depth, sizes = markers + marked, [5, 5, 2] if marked else [4, 4, 4]
    batches = Loader(DATA, sizes)
    value = compjax.evaluate(loss, WEIGHTS, batches)
    assert batches.passes == depth + (not marked)
    batches.passes = 0
    found = compjax.exact_value_and_grad(loss, WEIGHTS, batches)
    assert batches.passes == 2 * depth + (not marked)
    assert sorted(traces)[:-1] == sorted(set(sizes))  # The last one finds the rows.
    expected = jax.jit(jax.value_and_grad(inner))(WEIGHTS, DATA)
    assert_close((value, found), (expected[0], expected), atol=1e-5)


def test_a_second_call_compiles_nothing(caplog):
    batches = [X[:3], X[3:]]
    compjax.exact_value_and_grad(squared_gap, 1.0, batches)
    with jax.log_compiles():
        assert_close(compjax.exact_value_and_grad(squared_gap, 3.0, batches), (9, 18))
    assert not caplog.records


def test_markers_side_by_side_share_a_pass():
    batches = Loader(X, [3, 1])
    value = compjax.evaluate(
        lambda w, x: compjax.mean(x * x) - compjax.mean(x) ** 2, 1.0, batches
    )
    assert_close((value, batches.passes), (3.5, 1))


def scanned(weights, batch):
    def layer(h, w):
        return compjax.standardize(jnp.tanh(h @ w), 0), None

    return compjax.mean(jnp.sin(jax.lax.scan(layer, batch[0], weights[:4])[0]))


def branching(weights, batch):
    h = batch[0] @ weights[0]
    return jax.lax.cond(
        compjax.mean(h**2) > 0.1, lambda: compjax.logmeanexp(h), lambda: compjax.mean(h)
    )


def stopped(weights, batch):
    h = batch[0] @ weights[0]
    return compjax.mean(h * jax.lax.stop_gradient(compjax.mean(jnp.sqrt(0 * h) + h**2)))


@pytest.mark.parametrize("loss", [scanned, branching, stopped])
def test_control_flow(loss):
    assert_exact(loss, WEIGHTS, Loader(DATA, [1] * 12), DATA)


def test_many_batches_with_a_large_offset():
    x = 1e4 + np.random.default_rng(0).normal(size=2000).astype("float32")
    found = compjax.evaluate(lambda w, x: compjax.moments(x)[1], 1.0, x.reshape(-1, 4))
    assert_close(found, x.astype(float).var(), rtol=1e-3)


def test_small_batches_share_calls_though_the_loader_reuses_its_buffer(monkeypatch):
    x, calls, fold = np.array(normal(0, 283)) * 3, [], Kernel.fold
    monkeypatch.setattr(Kernel, "fold", lambda *args: calls.append(1) or fold(*args))

    class Reusing:
        def __iter__(self):
            buffer = np.empty(4, np.float32)
            for rows in np.split(x, range(4, len(x), 4)):
                buffer[: len(rows)] = rows
                yield buffer[: len(rows)]

    def loss(w, x):
        return variance(w, x), compjax.mean(x)

    found = compjax.exact_value_and_grad(
        loss, 1.0, Reusing(), has_aux=True, check=False
    )
    assert_close(found, ((x.var(), x.mean()), 2 * x.var()), atol=1e-5)
    assert len(calls) < 10


def test_convolutions_take_a_batch_at_a_time():
    def loss(kernel, x):
        return compjax.moments(jax.lax.conv(x, kernel, (1,), "SAME"))[1]

    data = normal(0, 6, 1, 5)
    assert_exact(loss, normal(1, 1, 1, 3), Loader(data, [2, 2, 2]), data)


def test_memory_does_not_grow_with_the_data():
    class Stream:
        def __init__(self, size):
            self.size, self.peak = size, 0

        def __iter__(self):
            for k in range(self.size):
                self.peak = max(self.peak, sum(x.nbytes for x in jax.live_arrays()))
                yield normal(k, 100_000)

    peaks = []
    for size in (10, 10, 100):
        gc.collect()
        before, stream = sum(x.nbytes for x in jax.live_arrays()), Stream(size)
        compjax.exact_value_and_grad(squared_gap, 1.0, stream)
        peaks.append(stream.peak - before)
    assert peaks[2] < 1.1 * peaks[1] < 4_000_000


def variance(w, x):
    return compjax.moments(w * x)[1]


def test_calibrating_for_averaged_weights():
    tx = optax.chain(compjax.compositional_grad(variance, X), optax.adam(0.1))
    _, state = tx.update(None, tx.init(1.0), 1.0, batch=X)
    calibrated = compjax.calibrate(variance, 2.0, state, [X[:3], X[3:]])
    assert jax.tree.structure(calibrated) == jax.tree.structure(state)
    assert_close((values(calibrated), values(state)), ([(6, 14)], [(3, 3.5)]))


def test_calibrating_nested_markers_matches_one_step_on_all_the_data():
    batches = Loader(DATA, [5, 5, 2])
    expected = replay(scanned, WEIGHTS, split(DATA, 12))[2]
    state = compjax.gradient_estimator(scanned).init(WEIGHTS, DATA)
    assert_close(
        values(compjax.calibrate(scanned, WEIGHTS, state, batches)), values(expected)
    )
    assert batches.passes == 5


def test_calibrate_refuses_bad_data_and_a_foreign_state():
    state = compjax.gradient_estimator(variance).init(1.0, X)
    with pytest.raises(ValueError, match="not finite on this data"):
        compjax.calibrate(variance, 1.0, state, [X, np.inf * X])
    with pytest.raises(ValueError, match="another loss"):
        compjax.calibrate(squared_gap, 1.0, state, [X])


class Exhausted:
    def __init__(self):
        self.rest = iter([X, X])

    def __iter__(self):
        return self.rest


def unmarked_variance(w, x):
    return compjax.mean((w * x - jnp.mean(w * x)) ** 2)


@pytest.mark.parametrize("function", [compjax.evaluate, compjax.exact_value_and_grad])
@pytest.mark.parametrize(
    ("loss", "batches", "message"),
    [
        (variance, [], "is empty"),
        (variance, iter([X]), "more than once"),
        (variance, {"x": X}, "more than once"),
        (lambda w, x: compjax.mean(x * compjax.mean(x)), Exhausted, "start afresh"),
        (lambda w, x: jnp.mean(w * x), [X[:3], X[3:]], "Mark the outermost mean"),
        (lambda w, x: compjax.mean(x, ()).sum(), [X[:3], X[3:]], "batch axis"),
        (unmarked_variance, [X[:3], X[3:]], "unmarked"),
        (unmarked_variance, split(X, 1), "unmarked"),
        (lambda w, x: compjax.mean(jnp.abs(x[:, None] - x)), split(X, 2), "pairs rows"),
    ],
)
def test_refusals(function, loss, batches, message):
    with pytest.raises((TypeError, ValueError), match=message):
        function(loss, 1.0, batches() if batches is Exhausted else batches)


def test_random_keys_and_shared_state_in_batches_raise_no_alarm():
    def loss(w, batch):
        x, key, shared = batch
        return compjax.mean(w * x * jax.random.uniform(key, x.shape) + shared.sum())

    keys = jax.random.split(jax.random.key(0))
    batches = [(x, key, X[:3]) for x, key in zip(split(X, 2), keys, strict=True)]
    assert_close(
        compjax.evaluate(loss, 1.0, batches), np.mean([loss(1.0, b) for b in batches])
    )
    assert compjax.diagnose(loss, 1.0, batches, steps=2).unmarked is False


def test_progress(capsys):
    pytest.importorskip("tqdm")
    compjax.exact_value_and_grad(variance, 1.0, [X[:3], X[3:]], progress=True)
    shown = capsys.readouterr().err
    assert "statistics, level 1" in shown
    assert "gradient, level 1" in shown


def test_diagnose_measures_the_bias(capsys):
    result = compjax.diagnose(squared_gap, 1.0, split(X, 1))
    assert_close(result.plain_error, abs(2 * np.mean((X - 6) * X) + 18) / 18)
    assert result.compjax_error < 0.01
    assert result.unmarked is False
    assert "38.9%" in result.verdict
    assert "Use compjax" in capsys.readouterr().out


def test_diagnose_says_when_compjax_is_not_needed():
    result = compjax.diagnose(
        lambda w, x: jnp.mean((w * x) ** 2), 1.0, split(X, 2), steps=2
    )
    assert "plain gradient will do" in result.verdict


@pytest.mark.parametrize("size", [1, 64])
@pytest.mark.parametrize(
    ("loss", "line"),
    [(unmarked_variance, 1), (lambda w, x: jnp.sum(w * x) * compjax.mean(x), 0)],
)
def test_diagnose_finds_an_unmarked_mean(loss, line, size):
    result = compjax.diagnose(loss, 1.0, normal(0, 4, size))
    assert result.unmarked
    assert f"at test_exact.py:{loss.__code__.co_firstlineno + line}" in result.verdict


@pytest.mark.parametrize(
    ("w", "extras"),
    [
        (1e-4, [(), ()]),
        (jnp.bfloat16(0.1), [(), ()]),
        (1.0, [0, 1]),
        (1.0, [jax.random.key(0), jax.random.key(1)]),
        (1.0, [jnp.ones(2)] * 2),
    ],
    ids=["tiny loss", "bfloat16", "counter", "key", "state as long as the batch"],
)
def test_an_unmarked_mean_is_found_whatever_the_scale_and_the_rest_of_the_batch(
    w, extras
):
    def loss(w, batch):
        return unmarked_variance(jnp.float32(w), batch[0])

    batches = list(zip(split(X, 2), extras, strict=True))
    assert compjax.diagnose(loss, w, batches).unmarked
    with pytest.raises(ValueError, match="unmarked"):
        compjax.evaluate(loss, w, batches)


@pytest.mark.parametrize("seed", range(20))
def test_a_loss_that_cancels_to_zero_raises_no_alarm(seed):
    assert abs(compjax.evaluate(centred, 1.3, normal(seed, 3, 8))) < 1e-6


def centred(w, x):
    return compjax.mean(compjax.standardize(w * x, 0))


def test_diagnose_falls_back_for_a_loss_with_a_fixed_batch_size():
    def loss(w, batch):
        return compjax.mean(jnp.stack([w * batch[0], batch[1]])) ** 2

    batches = [(x, jnp.ones(2)) for x in split(X, 2)]
    assert compjax.diagnose(loss, 1.0, batches, steps=2).unmarked is False


def test_diagnose_finds_that_a_short_batch_is_weighed_rightly():
    result = compjax.diagnose(lambda w, x: compjax.mean(w * x), 1.0, [X[:3], X[3:]])
    assert_close(result.plain_error, 1 / 3)
    assert result.compjax_error < 0.01


def test_a_loss_that_is_a_mutable_object():
    @dataclasses.dataclass
    class Loss:
        scale: float

        def __call__(self, w, x):
            return self.scale * variance(w, x)

    loss = Loss(1.0)
    assert_close(compjax.evaluate(loss, 1.0, split(X, 2)), 3.5)
    loss.scale = 2.0
    assert_close(compjax.evaluate(loss, 1.0, split(X, 2)), 7)


def test_parameters_with_no_gradient():
    with pytest.raises(TypeError, match="Split it off"):
        compjax.exact_value_and_grad(
            lambda p, x: variance(p[0], x), (1.0, jax.random.key(0)), [X]
        )


def test_single_rows_whose_first_labels_are_equal():
    def loss(w, batch):
        return compjax.losses.dice(jax.nn.sigmoid(w * batch[0]), batch[1])

    data = X, np.float32([0, 0, 1, 1])
    assert_exact(loss, 0.5, Loader(data, [1] * 4), data)
