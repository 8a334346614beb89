"""The transformation among the rest of optax."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import compjax
from tests.helpers import (
    X,
    assert_close,
    normal,
    repeat,
    replay,
    split,
    squared_gap,
    train,
    values,
)

ROWS = repeat(split(X, 1), 2000)


def chain(loss, *rest, **options):
    return optax.chain(compjax.compositional_grad(loss, X, **options), *rest)


@pytest.mark.parametrize(("rate", "answer"), [("auto", 2), (1, 1.44)])
def test_single_rows_reach_the_true_optimum(rate, answer):
    sgd = optax.sgd(optax.cosine_decay_schedule(1e-3, len(ROWS)))
    assert_close(
        train(chain(squared_gap, sgd, rate=rate), 1.0, ROWS)[0], answer, atol=5e-3
    )


def three_arguments():
    return optax.GradientTransformation(
        lambda params: (), lambda updates, state, params=None: (updates, state)
    )


ADAM = optax.adam(0.1)
WRAPPERS = {
    "MultiSteps": optax.MultiSteps(ADAM, 2),
    "apply_if_finite": optax.apply_if_finite(ADAM, 3),
    "masked": optax.masked(ADAM, {"a": True, "b": False}),
    "partition": optax.partition(
        {"x": ADAM, "y": optax.sgd(0.01)}, {"a": "x", "b": "y"}
    ),
    "clipping": optax.chain(optax.clip_by_global_norm(1.0), ADAM),
    "weight decay": optax.adamw(0.1, weight_decay=0.1),
    "inject_hyperparams": optax.inject_hyperparams(optax.adam)(0.1),
    "flatten": optax.flatten(ADAM),
    "ema": optax.chain(ADAM, optax.ema(0.5)),
    "schedule_free": optax.contrib.schedule_free_adamw(0.1),
    "foreign keywords": optax.chain(
        three_arguments(), ADAM, optax.contrib.reduce_on_plateau(patience=1)
    ),
}


def affine_gap(params, x):
    return (compjax.mean(params["a"] * x + params["b"]) - 6) ** 2


@pytest.mark.parametrize("name", WRAPPERS)
def test_a_wrapper_downstream_gets_the_estimators_gradient(name):
    wrapper = optax.chain(WRAPPERS[name])
    params = {"a": jnp.ones(()), "b": jnp.zeros(())}
    found, _ = train(
        chain(affine_gap, wrapper, warmup_steps=0), params, ROWS[:6], value=1.0
    )

    estimator = compjax.gradient_estimator(affine_gap, warmup_steps=0)

    def by_hand(carry, batch):
        params, tracking, state = carry
        _, grads, tracking = estimator.value_and_grad(params, batch, tracking)
        updates, state = wrapper.update(grads, state, params, value=1.0)
        return (optax.apply_updates(params, updates), tracking, state), None

    start = params, estimator.init(params, X), wrapper.init(params)
    assert_close(found, jax.lax.scan(by_hand, start, ROWS[:6])[0][0])
    assert found["a"] != 1


def test_accumulation_counts_both_micro_batches():
    tx = chain(squared_gap, optax.MultiSteps(optax.sgd(0.01), 2), warmup_steps=0)
    w, state = train(tx, jnp.ones(()), split(X, 2))
    assert_close(values(state), [3])
    assert_close(w, 1 - 0.01 * (2 * (1.5 - 6) * 1.5 + 2 * (3 - 6) * 4.5) / 2)


def test_bfloat16_parameters_accumulate_in_a_scan():
    batches = split(X, 2).astype(jnp.bfloat16)
    head = compjax.compositional_grad(squared_gap, batches[0], warmup_steps=0)
    tx = optax.chain(head, optax.MultiSteps(optax.sgd(0.01), 2))
    w, state = train(tx, jnp.ones((), jnp.bfloat16), batches)
    assert (w.dtype, values(state)[0].dtype) == (jnp.bfloat16, jnp.float32)
    assert_close(float(w), 1.2025, atol=0.01)


@pytest.mark.parametrize("rate", ["auto", 0.1])
@pytest.mark.parametrize(
    "loss",
    [
        squared_gap,
        lambda w, x: compjax.mean((w * x - compjax.mean(w * x)) ** 2),
        lambda w, x: compjax.logmeanexp(w * x) * compjax.moments(w * x)[1],
    ],
)
def test_a_bad_batch_changes_nothing(loss, rate):
    safe = optax.apply_if_finite(optax.adam(0.1), 3)
    tx = chain(loss, safe, rate=rate, warmup_steps=0)
    w, state = train(tx, 1.0, jnp.array([[1, 2], [np.inf, 0], [3, 6]]))
    clean_w, clean = train(tx, 1.0, split(X, 2))
    assert state[0].skipped == state[1].total_notfinite == 1
    assert (state[0].steps, state[0].withheld, state[0].started) == (3, 0, True)
    chex.assert_trees_all_equal(
        (w, state[0]._replace(counters=clean[0].counters)), (clean_w, clean[0])
    )


def test_frozen_parameters_stay():
    parts = {"a": optax.sgd(1e-3), "b": optax.set_to_zero()}
    tx = chain(affine_gap, optax.partition(parts, {"a": "a", "b": "b"}))
    params, _ = train(tx, {"a": 0.0, "b": 3.0}, ROWS)
    assert_close(params["a"], 1, atol=5e-3)
    assert params["b"] == 3


def test_an_injected_rate_takes_effect_with_one_compilation():
    static = "loss_fn", "example_batch"
    inject = optax.inject_hyperparams(compjax.compositional_grad, static)
    tx, w = inject(squared_gap, X, rate=1.0), jnp.ones(())
    chex.clear_trace_counter()
    update = jax.jit(chex.assert_max_traces(tx.update, n=1))
    state = tx.init(w)
    for rate, row, expected in [(1, 1, 1), (1, 2, 2), (0.5, 4, 3), (0.25, 7, 4)]:
        state.hyperparams["rate"] = jnp.float32(rate)
        _, state = update(None, state, w, batch=jnp.float32([row]))
        assert_close(values(state), [expected])


def test_the_state_keeps_the_last_loss_and_aux():
    def loss(w, batch):
        x, key = batch
        return squared_gap(w, x), (jax.random.fold_in(key, 1), x.sum())

    batch = X, jax.random.key(0)
    tx = compjax.compositional_grad(loss, batch, has_aux=True)
    _, state = tx.update(None, tx.init(1.0), 1.0, batch=batch)
    assert (state.loss, state.aux) == (9, (jax.random.fold_in(batch[1], 1), 12))


def test_a_schedule_counts_steps_from_zero():
    x = normal(0, 3, 1)
    schedule = optax.piecewise_constant_schedule(1.0, {2: 0.5})
    assert_close(values(replay(squared_gap, 1.0, x, rate=schedule)[2]), [x[1:].mean()])


def test_lookahead_after_the_head():
    def run(head, gradient):
        tx = optax.chain(*head, optax.lookahead(optax.sgd(0.01), 2, 0.5))
        params = optax.LookaheadParams.init_synced(jnp.ones(()))
        state = tx.init(params)
        for _ in range(3):
            updates, state = tx.update(gradient(params.fast, X), state, params, batch=X)
            params = optax.apply_updates(params, updates)
        return params

    ours = run([compjax.compositional_grad(squared_gap, X, rate=1)], lambda *_: None)
    assert_close(ours, run([], jax.grad(squared_gap)))


def test_sam_after_the_head():
    def run(head, gradient):
        sam = optax.contrib.sam(optax.sgd(0.01), optax.sgd(0.001))
        tx, w = optax.chain(*head, optax.GradientTransformation(*sam)), jnp.ones(())
        state = tx.init(w)
        for _ in range(4):
            updates, state = tx.update(gradient(w, X), state, w, batch=X)
            w += updates
        return w

    ours = run([compjax.compositional_grad(squared_gap, X, rate=1)], lambda *_: None)
    assert_close(ours, run([], jax.grad(squared_gap)))


def test_tree_map_params_reaches_every_other_array():
    tx = optax.chain(compjax.compositional_grad(squared_gap, X), optax.sgd(1, 0.9))
    state = tx.init(jnp.ones(()))
    sizes = optax.tree_map_params(
        tx, lambda _: -1, state, transform_non_params=lambda x: x.size
    )
    assert jax.tree.leaves(sizes) == [x.size for x in jax.tree.leaves(state[0])] + [-1]
