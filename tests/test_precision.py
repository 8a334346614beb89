"""Half precision, and dynamic loss scaling."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import compjax
from tests.helpers import assert_close, normal, pick, replay, split, train, values

X = normal(0, 512, 3) + 1
PARAMS = {"a": normal(1, 3, 4), "b": normal(2, 4, 4) / 2}


def network(params, x, dtype):
    for w in optax.tree.cast(params, dtype).values():
        x = jnp.tanh(compjax.standardize(x.astype(dtype) @ w, 0))
    return jnp.mean((x.astype("float32") - 0.5) ** 2)


def scaled(params, batch):
    return batch[1] * network(params, batch[0], "float16")


def close(found, expected, tolerance):
    error = optax.tree.norm(optax.tree.sub(found, expected))
    assert error < tolerance * optax.tree.norm(expected)


@pytest.mark.parametrize(
    ("dtype", "tolerance"), [("bfloat16", 0.05), ("float16", 0.01)]
)
def test_estimates_stay_in_float32_and_near_its_values(dtype, tolerance):
    (_, grads, state), (_, expected, full) = (
        replay(lambda p, x, d=d: network(p, x, d), PARAMS, split(X, 2), rate=0.01)
        for d in (dtype, "float32")
    )
    chex.assert_trees_all_equal_shapes_and_dtypes(state, full)
    close(values(state), values(full), tolerance)
    close(grads, expected, tolerance)


def test_a_small_rate_is_not_lost_in_the_rounding():
    x = jnp.concatenate([jnp.ones(2000), jnp.full(2000, 2.0)]).astype("bfloat16")
    _, _, state = replay(
        lambda w, x: w * compjax.mean(x) ** 2, 1.0, x[:, None], rate=1e-3
    )
    assert_close(values(state)[0], 2 - 0.999**2000, rtol=1e-3)


@pytest.mark.parametrize("step", [0, 100])
@pytest.mark.parametrize("where", ["backward", "forward"])
def test_an_overflow_changes_no_estimate_adjoint_or_rate(step, where):
    batches = split(X, 64 if step == 0 else 2)
    batches = batches, jnp.full(len(batches), 8.0)
    estimator = compjax.gradient_estimator(scaled)
    state = estimator.init(PARAMS, pick(batches, 0))
    if step:
        state = replay(scaled, PARAMS, pick(batches, slice(step)))[2]
    (x, scale), params = pick(batches, step), PARAMS
    if where == "forward":  # In the second layer, so the first has finite statistics.
        params = {**PARAMS, "b": 1e6 * PARAMS["b"]}
    else:
        scale = jnp.float32(2**30)
    _, grads, new = jax.jit(estimator.value_and_grad)(params, (x, scale), state)
    assert not np.isfinite(optax.tree.norm(grads))
    chex.assert_trees_all_equal(new[:2], state[:2])
    assert (new.skipped, new.started) == (1, state.started)


def test_float16_with_no_scale_is_all_or_nothing_too():
    estimator = compjax.gradient_estimator(lambda p, x: 1e9 * network(p, x, "float16"))
    state = estimator.init(PARAMS, X)
    chex.assert_trees_all_equal(
        estimator.value_and_grad(PARAMS, X, state)[2][:2], state[:2]
    )


def test_a_scale_may_overflow_bfloat16_but_a_lasting_nan_holds_nothing_up():
    def loss(params, batch):
        value = network(params[0], batch[0], "bfloat16") + jnp.linalg.norm(params[1])
        return batch[1] * value

    estimator, params = compjax.gradient_estimator(loss), (PARAMS, jnp.zeros(2))
    first, step = estimator.init(params, (X, 1.0)), jax.jit(estimator.value_and_grad)
    chex.assert_trees_all_equal(step(params, (X, jnp.inf), first)[2][:2], first[:2])
    _, grads, state = step(params, (X, 1.0), first)
    assert jnp.isnan(grads[1]).all() and state.started and not state.skipped


def test_in_float32_a_weight_that_the_loss_closes_over_is_no_scale():
    def step(state, row):
        weight = row[0, 0] ** 2
        return compjax.gradient_estimator(
            lambda p, x: weight * network(p, x, "float32")
        ).value_and_grad(PARAMS, row, state)[:0:-1]

    def whole(params, x):
        return x[0, 0] ** 2 * network(params, x, "float32")

    state = compjax.gradient_estimator(lambda p, x: network(p, x, "float32")).init(
        PARAMS, X
    )
    expected = jax.lax.scan(
        lambda s, x: compjax.gradient_estimator(whole).value_and_grad(PARAMS, x, s)[
            :0:-1
        ],
        state,
        X[:, None],
    )[1]
    close(jax.lax.scan(step, state, X[:, None])[1], expected, 1e-3)


@pytest.mark.parametrize("closed_over", [False, True])
def test_a_change_of_scale_leaves_the_unscaled_gradient(closed_over):
    def step(state, batch):
        x, scale = batch
        loss = (lambda p, x: scaled(p, (x, scale))) if closed_over else scaled
        estimator = compjax.gradient_estimator(loss)
        _, grads, state = estimator.value_and_grad(
            PARAMS, x if closed_over else batch, state
        )
        return state, optax.tree.scale(1 / scale, grads)

    state = compjax.gradient_estimator(scaled).init(PARAMS, (X[:2], 1.0))
    run = jax.jit(lambda scales: jax.lax.scan(step, state, (split(X, 2), scales))[1])
    scales = 2.0 ** np.random.default_rng(0).integers(4, 10, 256)
    close(run(scales), run(np.full(256, 64.0)), 2e-3)


@pytest.mark.parametrize("library", ["flax.training.dynamic_scale", "jmp"])
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_dynamic_scale_trains_as_float32_does_on_the_batches_that_fit(library):
    module = pytest.importorskip(library)

    def flax_step(scaler, value_and_grad, params):
        grads, state = value_and_grad(scaler.scale)
        grads = optax.tree.scale(1 / scaler.scale, grads)
        scaler, _, _, grads = scaler.value_and_grad(optax.tree.vdot)(params, grads)
        return scaler, grads, state

    def jmp_step(scaler, value_and_grad, params):
        grads, state = value_and_grad(scaler)
        grads = scaler.unscale(grads)
        return scaler.adjust(module.all_finite(grads)), grads, state

    def loss(params, batch):
        value = network(params, batch[0], "float16")
        return batch[1].scale(value) if library == "jmp" else batch[1] * value

    estimator = compjax.gradient_estimator(loss)
    tx = optax.apply_if_finite(optax.sgd(0.003), 100)

    def step(carry, x):
        params, scaler, state, opt_state = carry
        scaler, grads, state = (jmp_step if library == "jmp" else flax_step)(
            scaler,
            lambda s: estimator.value_and_grad(params, (x, s), state)[1:],
            params,
        )
        updates, opt_state = tx.update(grads, opt_state)
        params = optax.apply_updates(params, updates)
        return (params, scaler, state, opt_state), opt_state.last_finite

    first, batches = jnp.float32(2**22), split(X, 2)
    if library == "jmp":
        given = scaler = module.DynamicLossScale(first, period=20)
    else:
        given, scaler = first, module.DynamicScale(growth_interval=20, scale=first)
    carry = PARAMS, scaler, estimator.init(PARAMS, (X[:2], given)), tx.init(PARAMS)
    (params, _, state, _), finite = jax.lax.scan(step, carry, batches)
    assert 10 < state.skipped == np.sum(~finite) < 30

    head = compjax.compositional_grad(lambda p, x: network(p, x, "float32"), X[:2])
    expected, _ = train(optax.chain(head, optax.sgd(0.003)), PARAMS, batches[finite])
    close(optax.tree.sub(params, PARAMS), optax.tree.sub(expected, PARAMS), 0.02)
