"""`convert` for Equinox models, inside a transformation."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import compjax
from tests.helpers import X, assert_close, assert_settles, normal, replay, split

eqx = pytest.importorskip("equinox")

DATA = normal(0, 8, 2)
KEY = jax.random.key(0)


class ScaledNorm(eqx.nn.BatchNorm):
    def __call__(self, x, state, *, key=None):
        x, state = super().__call__(x, state)
        return 2 * x, state


class Tangle(eqx.Module):
    """Nested, shared, scanned, rematerialised and subclassed layers, with dropout."""

    shared: eqx.nn.Sequential
    stack: eqx.nn.Sequential
    last: eqx.nn.Sequential
    dropout: eqx.nn.Dropout

    def __init__(self, mode, dropout=0.0):
        def block(key, norm=eqx.nn.BatchNorm):
            linear = eqx.nn.Linear(2, 2, key=key)
            return eqx.nn.Sequential(
                [linear, norm(2, "batch", eps=0.1, momentum=0.5, mode=mode)]
            )

        keys = jax.random.split(KEY, 4)
        self.shared, self.last = block(keys[0]), block(keys[1], ScaledNorm)
        self.stack = eqx.filter_vmap(block)(keys[2:])
        self.dropout = eqx.nn.Dropout(dropout)

    def __call__(self, x, state):
        for _ in range(2):
            x, state = self.shared(jnp.tanh(x), state)
        arrays, static = eqx.partition(self.stack, eqx.is_array)

        @jax.checkpoint
        def layer(x, inputs):
            return eqx.combine(inputs[0], static)(jnp.tanh(x), inputs[1])

        x, stacked = jax.lax.scan(layer, x, (arrays, state.substate(self.stack)))
        return self.last(self.dropout(x, key=KEY), state.update(stacked))


@eqx.filter_jit
def apply(model, x, state):
    return jax.vmap(model, (0, None), (0, None), axis_name="batch")(x, state)


def as_loss(model, state):
    params, static = eqx.partition(model, eqx.is_inexact_array)

    def loss(params, x):
        y, new = apply(eqx.combine(params, static), x, state)
        return jnp.mean(jnp.sin(y)), new

    return loss, params


def test_a_converted_model_is_the_original_outside_a_transformation():
    model, state = eqx.nn.make_with_state(Tangle)("batch", dropout=0.5)
    found = apply(compjax.equinox.convert(model), DATA, state)
    assert_close(found, apply(model, DATA, state), atol=1e-5)


def test_a_converted_model_settles_on_the_full_batch_gradient():
    model, state = eqx.nn.make_with_state(Tangle)("batch")
    loss, params = as_loss(compjax.equinox.convert(model), state)
    tracking = assert_settles(
        lambda *args: loss(*args)[0], params, DATA, 2, passes=10_000
    )
    assert len(tracking.estimates) == 4


@pytest.mark.parametrize("mode", ["batch", "ema"])
def test_checkpoints_load_both_ways(mode, tmp_path):
    def transfer(source, target):
        eqx.tree_serialise_leaves(tmp_path / "model.eqx", source)
        return eqx.tree_deserialise_leaves(tmp_path / "model.eqx", target)

    original = eqx.nn.make_with_state(Tangle)(mode)
    model, state = transfer(original, compjax.equinox.convert(original))
    _, state = apply(model, DATA, state)
    found, expected = (
        apply(eqx.nn.inference_mode(model), DATA, state)[0]
        for model, state in (transfer((model, state), original), (model, state))
    )
    chex.assert_trees_all_equal(found, expected)
    assert not np.allclose(
        found, apply(eqx.nn.inference_mode(model), DATA, original[1])[0]
    )


def test_tracked_moments_feed_the_running_averages():
    layer, state = eqx.nn.make_with_state(compjax.equinox.FullNorm)(
        1, "batch", momentum=0.0, mode="ema"
    )
    loss, params = as_loss(layer, state)
    (_, states), _, _ = replay(loss, params, split(X[:, None], 1), has_aux=True)
    mean, variance = states.get(layer.ema_state_index)
    assert_close((mean[-1, 0], variance[-1, 0]), (3, 3.5))


def test_convert_refuses_a_model_with_no_batch_norm():
    with pytest.raises(ValueError, match=r"found no equinox.nn.BatchNorm"):
        compjax.equinox.convert(eqx.nn.Linear(2, 2, key=KEY))


@pytest.mark.parametrize("mode", ["batch", "ema"])
def test_evaluate_returns_exact_running_averages(mode):
    layer, state = eqx.nn.make_with_state(compjax.equinox.FullNorm)(
        1, "batch", mode=mode
    )
    loss, params = as_loss(layer, state)
    _, state = compjax.evaluate(loss, params, split(X[:, None], 2), has_aux=True)
    served, _ = apply(eqx.nn.inference_mode(layer), X[:, None], state)
    assert_close(served[:, 0], (X - 3) / X.std(), atol=1e-4)
