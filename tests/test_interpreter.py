"""Markers under JAX's higher-order functions."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import compjax
from tests.helpers import (
    X,
    assert_close,
    assert_settles,
    cpu_mesh,
    normal,
    one_over_k,
    replay,
    settle,
    split,
    values,
)

PARAMS = jnp.array([[1.0, 0.3], [0.7, -0.5]])
DATA = normal(0, 8), normal(1, 8)


def layer(h, p, axis_name=None):
    z = compjax.standardize(
        jnp.tanh(p[0] * h + p[1]), 0, epsilon=0.1, axis_name=axis_name
    )
    return z * jnp.cos(compjax.mean(z**3, axis_name=axis_name))


def unrolled(h, params, layer=layer):
    return functools.reduce(layer, params, h)


def scanned(h, params, layer=layer, **options):
    return lax.scan(lambda h, p: (layer(h, p), None), h, params, **options)[0]


def already_traced():
    traced = jax.jit(layer)
    for size in (1, 2, 8):
        traced(jnp.ones(size), PARAMS[0])
    return traced


def sharded(h, params, axis_name="data", **options):
    body = functools.partial(
        unrolled, layer=functools.partial(layer, axis_name=axis_name)
    )
    specs = {"in_specs": (P("data"), P()), "out_specs": P("data")}
    return jax.shard_map(body, mesh=cpu_mesh(2), **specs, **options)(h, params)


NETWORKS = {
    "jit": jax.jit(unrolled),
    "traced jit": lambda h, p: unrolled(h, p, already_traced()),
    "checkpoint": lambda h, p: unrolled(h, p, jax.checkpoint(layer)),
    "scan": scanned,
    "reversed scan": lambda h, p: scanned(h, p[::-1], reverse=True, unroll=2),
    "fori_loop": lambda h, p: lax.fori_loop(0, 2, lambda i, h: layer(h, p[i]), h),
    "scan of checkpoint": lambda h, p: scanned(h, p, jax.checkpoint(jax.jit(layer))),
    "scan of scan": lambda h, p: scanned(h, p[:, None], scanned),
    "cond": lambda h, p: lax.cond(
        p[0, 0] > 0, unrolled, lambda h, p: layer(-h, p[0]), h, p
    ),
    "vmap": lambda h, p: jax.vmap(scanned, (None, 2))(h, jnp.stack([-p, p], 2))[1],
    "named vmap": lambda h, p: jax.vmap(
        lambda h: unrolled(h, p, functools.partial(layer, axis_name="rows")),
        axis_name="rows",
    )(h[:, None])[:, 0],
    "shard_map": sharded,
    "unchecked shard_map": functools.partial(sharded, check_vma=False),
}


def as_loss(network):
    return lambda p, batch: compjax.mean((network(batch[0], p) - batch[1]) ** 2)


@functools.cache
def stream(network, rate="auto"):
    batches = normal(2, 40, 2), normal(3, 40, 2)
    return replay(as_loss(network), PARAMS, batches, warmup_steps=0, rate=rate)


@pytest.mark.parametrize("name", NETWORKS)
def test_each_step_equals_the_plain_python_model(name):
    rate = 0.2 if name == "vmap" else "auto"  # Its other lane has a vote on the rate.
    found, expected = (stream(f, rate)[:2] for f in (NETWORKS[name], unrolled))
    assert_close(found, expected, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("name", ["traced jit", "scan of checkpoint", "cond", "vmap"])
def test_the_settled_gradient_is_the_full_data_gradient(name):
    assert_settles(as_loss(NETWORKS[name]), PARAMS, DATA, 1, passes=10_000)


def test_recomputation_updates_each_estimate_once():
    assert_close(values(stream(NETWORKS["checkpoint"])[2]), values(stream(unrolled)[2]))


def test_scanned_layers_have_an_estimate_each():
    def loss(scales, x):
        def layer(h, scale):
            return scale * compjax.standardize(h, 0, epsilon=0) + 1

        return jnp.mean(scanned(x, scales, layer) ** 3)

    _, grads, state = settle(loss, jnp.full(2, 2.0), split(X, 2))
    assert_close(values(state), [(np.array([3, 1]), np.array([3.5, 4]))], atol=5e-3)
    assert_close(grads, jax.grad(loss)(jnp.full(2, 2.0), X), atol=5e-2)


def test_a_scan_keeps_constants_outputs_and_forwarded_values():
    def loss(w, x):
        def step(carry, scale):
            total, unchanged = carry
            mean = compjax.mean(w * x * scale)
            return (total + mean**2, unchanged), (scale, mean * unchanged, w)

        (total, _), outputs = lax.scan(step, (0.0, w), jnp.array([1.0, 2.0]))
        return total + jnp.stack(outputs).prod()

    assert_settles(loss, 0.5, X, 1)


def test_a_branch_that_is_not_taken_keeps_its_estimate():
    def loss(w, batch):
        task, x = batch
        branches = [lambda k=k: compjax.mean(w * x) ** k for k in (2, 3, 4)]
        return lax.switch(task, branches)

    _, grads, state = settle(loss, 1.0, (jnp.array([0, 1, 0, 1]), split(X, 1)))
    assert_close(values(state), [2, 4, 0], atol=1e-3)
    assert_close(grads, (2 * 2**2 + 3 * 4**3) / 2, rtol=1e-3)


def test_vmapped_runs_take_their_own_branches():
    def loss(w, x):
        return lax.cond(
            w > 0, lambda: compjax.mean(w * x) ** 2, lambda: compjax.mean(w / x)
        )

    def run(w):
        _, grads, state = replay(loss, w, split(X, 1))
        return grads, values(state)

    singles = jax.tree.map(lambda *x: np.stack(x), run(1.0), run(-1.0))
    assert_close(jax.vmap(run)(jnp.array([1.0, -1.0])), singles)


@pytest.mark.parametrize(
    "wrap", [lambda f: f, lambda f: lambda w, x: lax.map(lambda w: f(w, x), w[None])[0]]
)
def test_a_marker_behind_stop_gradient_still_updates(wrap):
    def loss(w, x):
        # The derivative of the square root is infinite at x = 1, and must not be used.
        share = lax.stop_gradient(compjax.mean(jnp.sqrt(w * x - 1)))
        return share * compjax.mean(w * x)

    state = assert_settles(wrap(loss), jnp.array(1.0), X, 1)
    assert_close(values(state)[0].squeeze(), np.sqrt(X - 1).mean(), atol=1e-3)


def test_rebuilding_keeps_unroll_and_shardings():
    sharding = NamedSharding(cpu_mesh(2), P("data"))

    @functools.partial(jax.jit, out_shardings=sharding)
    def network(h, params):
        return scanned(h, jnp.tile(params, (3, 1)), unroll=3)

    def loss(params, x):
        output = network(x, params)
        return jnp.mean(output**3), output

    estimator = compjax.gradient_estimator(loss, has_aux=True, rate=1)
    args = PARAMS, DATA[0], estimator.init(PARAMS, DATA[0])
    step = jax.jit(estimator.value_and_grad)
    (_, output), grads, _ = step(*args)
    assert output.sharding.is_equivalent_to(sharding, 1)
    assert "unroll=3" in str(step.trace(*args).jaxpr)
    assert_close(grads, jax.grad(loss, has_aux=True)(*args[:2])[0], atol=1e-4)


def custom(decorator):
    function = decorator(lambda x: compjax.mean(x))
    if decorator is jax.custom_jvp:
        function.defjvps(lambda t, _, x: t.mean())
    else:
        function.defvjp(lambda x: (x.mean(), x), lambda x, c: (c / len(x) + 0 * x,))
    return function


UNSUPPORTED = {
    "while_loop": lambda x: lax.while_loop(
        lambda c: c < 9, jax.jit(lambda c: c + compjax.mean(x)), 0.0
    ),
    "custom_jvp": custom(jax.custom_jvp),
    "custom_vjp": custom(jax.custom_vjp),
    "custom_linear_solve": lambda x: lax.custom_linear_solve(
        lambda v: v * compjax.mean(v), x, lambda _, b: b
    ).sum(),
    "differentiated": lambda x: jax.grad(lambda x: compjax.mean(x) ** 2)(x).sum(),
    "mapped by `vmap`": lambda x: jax.vmap(
        lambda p: lax.cond(p > 2, jax.jit(lambda x: compjax.mean(x)), jnp.sum, x)
    )(x).sum(),
    "axis_name=": lambda x: sharded(x, PARAMS, axis_name=None).sum(),
    "shard to shard": lambda x: sharded(x, PARAMS, None, check_vma=False).sum(),
}


@pytest.mark.parametrize("place", UNSUPPORTED)
def test_a_marker_anywhere_else_raises(place):
    estimator = compjax.gradient_estimator(lambda w, x: UNSUPPORTED[place](w * x))
    with pytest.raises(ValueError, match=rf"test_interpreter.py:\d+ .*{place}"):
        estimator.init(1.0, X)


def test_the_same_constructs_work_beside_a_marker():
    def loss(w, x):
        x = jax.vmap(lambda x: lax.cond(x > 2, jnp.sin, jnp.cos, x))(w * x)
        x = jax.vmap(jax.grad(jnp.tanh))(jax.nn.relu(x))
        x = lax.select(x > 0, x, lax.stop_gradient(x))
        steps = lax.while_loop(lambda c: c < 3, lambda c: c + 1, 0)
        return compjax.mean(x) ** steps.astype(float)

    assert_settles(loss, 1.0, X, 1)


def test_a_changed_closure_is_seen_without_jit():
    target = [6.0]
    estimator = compjax.gradient_estimator(
        lambda w, x: compjax.mean(w * x) - target[0], rate=one_over_k
    )
    state = estimator.init(1.0, X)
    target[0] = 1.0
    assert estimator.value_and_grad(1.0, X, state)[0] == 2
