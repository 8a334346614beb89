"""The mini-batch bias, removed through each framework's own training loop."""

import chex
import jax
import jax.numpy as jnp
import optax
import pytest

import compjax
from tests.helpers import X, assert_close, repeat, split, squared_gap

eqx = pytest.importorskip("equinox")
nnx = pytest.importorskip("flax.nnx")
serialization = pytest.importorskip("flax.serialization")
train_state = pytest.importorskip("flax.training.train_state")

ROWS = repeat(split(X, 1), 1000)
SGD = optax.sgd(1e-3)


def test_train_state():
    class State(train_state.TrainState):
        tracking: compjax.CompositionalState

    estimator = compjax.gradient_estimator(lambda p, x: squared_gap(p["w"], x))

    def step(state, batch):
        _, grads, tracking = estimator.value_and_grad(
            state.params, batch, state.tracking
        )
        return state.apply_gradients(grads=grads, tracking=tracking), None

    params = {"w": jnp.ones(())}
    start = State.create(
        apply_fn=None, params=params, tx=SGD, tracking=estimator.init(params, X)
    )
    state, _ = jax.lax.scan(step, start, ROWS)
    assert_close(state.params["w"], 2, atol=0.01)
    restored = serialization.from_bytes(start, serialization.to_bytes(state))
    chex.assert_trees_all_equal(restored, state)


def test_nnx_optimizer():
    model = nnx.Linear(1, 1, use_bias=False, rngs=nnx.Rngs(0))
    graph = nnx.graphdef(model)

    def loss(params, x):
        return squared_gap(1, nnx.merge(graph, params)(x))

    tx = optax.chain(compjax.compositional_grad(loss, ROWS[0]), SGD)
    optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)

    @nnx.scan(in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)
    def run(carry, batch):
        carry[1].update(carry[0], None, batch=batch)
        return carry

    run((model, optimizer), ROWS)
    assert_close(model.kernel[0, 0], 2, atol=0.01)
    assert "4000 in all" in compjax.summary(optimizer.opt_state)


def test_equinox():
    model = eqx.nn.MLP(
        "scalar", "scalar", 1, 0, use_final_bias=False, key=jax.random.key(0)
    )
    params, static = eqx.partition(model, eqx.is_array)

    def loss(params, x):
        return squared_gap(1, jax.vmap(eqx.combine(params, static))(x))

    tx = optax.chain(compjax.compositional_grad(loss, X), SGD)

    def step(carry, batch):
        updates, state = tx.update(None, carry[1], carry[0], batch=batch)
        return (eqx.apply_updates(carry[0], updates), state), None

    (params, _), _ = jax.lax.scan(step, (params, tx.init(params)), ROWS)
    assert_close(params.layers[0].weight[0, 0], 2, atol=0.01)
