"""What a step costs, in counts that need no clock, and the tricks that keep it low."""

import re

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import compjax
from compjax._jaxpr import steering
from compjax._tracking.packing import pack, unpack
from tests.helpers import assert_close, cpu_mesh, normal

# What users compile with. The other tests trade it for a quicker compiler.
OPTIMISED = {"xla_backend_optimization_level": 3}
SGD = optax.sgd(0.1, momentum=0.9)


def network(weights, x):
    for w in weights:
        x = jax.nn.relu(compjax.standardize(x @ w, 0))
    return jnp.mean((x - 1) ** 2)


def both_steps(loss, params, x, **options):
    """The compiled plain step and compjax's, with their arguments."""

    def compiled(tx, gradient):
        def step(params, state, x):
            updates, state = tx.update(gradient(params, x), state, params, batch=x)
            return optax.apply_updates(params, updates), state

        args = params, tx.init(params), x
        return jax.jit(step, donate_argnums=(0, 1)).lower(*args).compile(), args

    head = compjax.compositional_grad(loss, x, **options)
    plain = compiled(optax.chain(SGD), jax.grad(loss))
    return plain, compiled(optax.chain(head, SGD), lambda *_: None)


def test_a_marker_adds_one_argument_to_a_step():
    def leaves(depth):
        estimator = compjax.gradient_estimator(network)
        return len(
            jax.tree.leaves(estimator.init([jnp.eye(96)] * depth, normal(0, 2, 96)))
        )

    assert (leaves(1), leaves(7)) == (3, 9)


@pytest.mark.parametrize(
    "statistic",
    [
        lambda z: compjax.track(z.T @ z / len(z), len(z)),
        lambda z: compjax.covariance(z, where=z[:, 0] > 0).matrix,
        lambda z: compjax.mean(z[:, None] * z[..., None], 0, where=z[:, :1, None] > 0),
    ],
)
def test_a_wide_statistic_takes_two_copies(statistic):
    estimator = compjax.gradient_estimator(lambda w, x: statistic(w * x).var())
    state = jax.eval_shape(estimator.init, 1.0, jnp.ones((4, 2048)))
    assert sum(x.size for x in jax.tree.leaves(state)) < 2.01 * 2048**2


def test_no_gradient_is_kept_waiting():
    weights = list(normal(0, 8, 256, 256))
    memories = [
        step.memory_analysis()
        for step, _ in both_steps(network, weights, normal(1, 16, 256))
    ]
    plain, ours = (m.argument_size_in_bytes + m.temp_size_in_bytes for m in memories)
    # A GPU adds a plain gradient to its momentum in place, and ours a layer at a time.
    assert ours < 1.05 * plain + weights[0].nbytes * (jax.default_backend() != "cpu")


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_sharded_parameters_are_never_gathered_whole(kind):
    mesh, explicit = cpu_mesh(4, kind=kind), kind == AxisType.Explicit
    put = jax.sharding.reshard if explicit else jax.lax.with_sharding_constraint

    def loss(weights, x):
        def layer(h, w):
            return put(jnp.tanh(h @ put(w, P())), P("data")), None

        h, _ = jax.lax.scan(jax.checkpoint(layer), x, weights)
        return (compjax.mean(h**2) - 1) ** 2

    with jax.set_mesh(mesh):
        weights = jax.device_put(
            normal(0, 16, 128, 128), NamedSharding(mesh, P(None, "data"))
        )
        x = jax.device_put(normal(1, 8, 128), NamedSharding(mesh, P("data")))
        steps = both_steps(loss, weights, x)
    plain, ours = (step.memory_analysis().temp_size_in_bytes for step, _ in steps)
    assert ours < 1.05 * plain


def test_lanes_on_several_devices_do_not_communicate():
    estimator, x = compjax.gradient_estimator(network), normal(0, 4, 8, 3)

    def step(x):
        return estimator.value_and_grad(
            [jnp.eye(3)], x, estimator.init([jnp.eye(3)], x)
        )

    lanes = NamedSharding(cpu_mesh(4), P("data"))
    compiled = jax.jit(jax.vmap(step), out_shardings=lanes).lower(
        jax.device_put(x, lanes)
    )
    assert not re.search("all-(reduce|gather|to-all)", compiled.compile().as_text())


def test_the_fully_optimised_step_is_the_plain_gradient_at_rate_one():
    weights, x = list(normal(0, 3, 40, 40) / 6), normal(1, 50, 40)
    estimator = compjax.gradient_estimator(network, rate=1)
    step = jax.jit(estimator.value_and_grad, compiler_options=OPTIMISED)
    state = step(weights, -x, estimator.init(weights, x))[2]
    expected = jax.jit(jax.value_and_grad(network))(weights, x)
    assert_close(step(weights, x, state)[:2], expected)


@settings(max_examples=10)
@given(
    offset=st.sampled_from([0, 1e4, -3e5]),
    outlier=st.sampled_from([0, 1, 2, 3]),
    order=st.sampled_from([np.sort, np.copy]),
    seed=st.integers(0, 99),
)
def test_a_variance_in_one_pass_survives_offsets_and_outliers(
    offset, outlier, order, seed
):
    x = offset + order(np.random.default_rng(seed).lognormal(size=40_000))
    x[outlier * len(x) // 4] += 1e5 * outlier  # These are where a centre is sought.
    x = x.astype(np.float32)
    exact = x.astype(float).mean(), x.astype(float).var()
    assert_close(compjax.moments(x), exact, rtol=3e-4)


def test_steering_changes_no_derivative():
    def curved(steer, x):
        a, b, _ = steer((jnp.sin(x), x.sum(), jnp.ones(2)))
        return jnp.sum(a * b) ** 2

    def derivatives(steer):
        def each(x):
            return jax.grad(curved, 1)(steer, x), jax.hessian(curved, 1)(steer, x)

        return jax.jit(lambda x: (each(x[0]), jax.vmap(each)(x)))(normal(0, 2, 3))

    assert_close(derivatives(steering.finished), derivatives(lambda tree: tree))


@settings(max_examples=8)
@given(
    shapes=st.lists(
        st.sampled_from([(), (1,), (3, 2), (5000,)]), min_size=1, max_size=4
    ),
    lanes=st.sampled_from([(), (2,)]),
)
def test_packing_loses_nothing(shapes, lanes):
    tree = [normal(k, *lanes, *shape) for k, shape in enumerate(shapes)]
    tree.append(jnp.full(lanes, 2**31 - 1))
    found = unpack(pack(tree, len(lanes)), jax.tree.structure(tree))
    chex.assert_trees_all_equal(found, tree, strict=True)
