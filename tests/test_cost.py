"""What keeps a step cheap, counted rather than timed."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import compjax
from compjax import _anchor
from tests.helpers import X, assert_close, normal, pick, replay, squared_gap


def network(weights, x):
    for w in weights:
        x = jnp.tanh(compjax.standardize(x @ w, 0))
    return jnp.mean(x**2)


def test_the_state_has_a_leaf_for_each_marker_and_is_small_beside_the_model():
    def state(depth):
        weights = [jax.ShapeDtypeStruct((512, 512), jnp.float32)] * depth
        leaves = jax.tree.leaves(
            compjax.gradient_estimator(network).init(weights, jnp.ones((1, 512)))
        )
        return len(leaves), sum(x.size for x in leaves) / (depth * 512**2)

    assert state(10)[0] - state(1)[0] == 9
    assert state(10)[1] < 0.07


@pytest.mark.parametrize("way", ["jit", "vmap", "eager", "fixed rate"])
def test_a_review_comes_once_in_16_steps_and_repeats_no_print(way):
    calls, prints = [], []

    def counted(x):
        calls.append(None)
        return x

    def loss(w, x):
        jax.debug.callback(lambda: prints.append(None))
        # It depends on w, or XLA could reuse the first call's result.
        inputs = x + 0 * jax.lax.stop_gradient(w)
        x = jax.pure_callback(counted, x, inputs, vmap_method="broadcast_all")
        return squared_gap(w, x)

    rate = 0.5 if way == "fixed rate" else "auto"
    estimator = compjax.gradient_estimator(loss, rate=rate)
    arguments, step = (jnp.ones(()), jnp.asarray(X)), estimator.value_and_grad
    state = estimator.init(*arguments)
    if way == "vmap":
        arguments, state = jax.tree.map(lambda x: jnp.stack([x, x]), (arguments, state))
        step = jax.vmap(step)
    step = step if way == "eager" else jax.jit(step)
    for _ in range(32):
        state = jax.block_until_ready(step(*arguments, state))[2]
    jax.effects_barrier()
    assert (len(calls), len(prints)) == (32 if way == "fixed rate" else 34, 32)


def test_lanes_that_are_reviewed_at_different_steps_do_not_affect_each_other():
    estimator, batches = compjax.gradient_estimator(squared_gap), normal(0, 30, 2)
    states = [replay(squared_gap, 1.0, batches[:n])[2] for n in (5, 9)]

    def run(state):
        def step(state, x):
            return estimator.value_and_grad(x[0], x, state)[2], None

        return jax.lax.scan(step, state, batches)[0]

    together = jax.vmap(run)(jax.tree.map(lambda *x: jnp.stack(x), *states))
    assert_close(pick(together, 1), run(states[1]), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16, jnp.complex64])
def test_the_sketch_keeps_small_arrays_whole_and_large_ones_on_average(dtype):
    shapes = [(), (3, 5), (301, 77)]
    change = [normal(i, *shape).astype(dtype) for i, shape in enumerate(shapes)]
    change.append(jnp.arange(3))
    zeros = jax.tree.map(jnp.zeros_like, change)
    moved = _anchor.move(zeros, _anchor.sketch(change), 0)
    assert [x.dtype for x in moved] == [x.dtype for x in change]
    assert_close(moved[:2], change[:2])
    found, true = (np.asarray(x[2], np.complex64).ravel() for x in (moved, change))
    assert_close(np.vdot(true, found).real / np.vdot(true, true).real, 1, atol=0.15)
