"""A converted model starts from its running averages, if they have been trained."""

import jax
import jax.numpy as jnp
import optax
import pytest
from jax.sharding import PartitionSpec as P

import compjax
from tests.helpers import assert_close, cpu_mesh, normal, rate_of
from tests.test_adopt import (
    LOOSE,
    Net,
    equinox_model,
    eqx,
    evaluated,
    inference,
    nnx,
    trained,
)

X = normal(0, 256, 3) + 1
FRESH = Net().init(jax.random.key(0), X)
SAVED = compjax.linen.adopt(Net().apply, trained(FRESH), [X])
MODEL = compjax.linen.convert(Net())


def loss(params, batch, calls=1):
    x, stats = batch
    for _ in range(calls):
        variables = {"params": params, "batch_stats": stats}
        output, new = MODEL.apply(variables, x, True, mutable="batch_stats")
        stats = new["batch_stats"]
    return jnp.mean(jnp.sin(output)), (output, stats)


def steps(variables, count, loss=loss, size=1, **options):
    """Each step's outputs and gradient, at fixed parameters, and the last state."""
    estimator = compjax.gradient_estimator(loss, has_aux=True, **options)
    params, stats = variables["params"], variables["batch_stats"]

    def step(carry, x):
        (_, (output, stats)), grads, state = estimator.value_and_grad(
            params, (x, carry[0]), carry[1]
        )
        return (stats, state), (output, grads)

    first = stats, estimator.init(params, (X[:size], stats))
    (_, state), found = jax.lax.scan(
        step, first, X[: count * size].reshape(count, size, 3)
    )
    return *found, state


@pytest.mark.parametrize("calls", [1, 2])
def test_the_first_outputs_are_the_checkpoints_and_no_step_waits(calls):
    outputs, grads, state = steps(SAVED, 4, lambda p, b: loss(p, b, calls))
    expected = Net().apply(SAVED, X[:4])
    assert_close(outputs[0, 0], expected[0], **LOOSE)
    assert (
        abs(outputs[:, 0] - expected).max() < 0.1 * Net().apply(SAVED, X).std(0).max()
    )
    assert (jax.vmap(optax.tree.norm)(grads) > 0).all()
    assert rate_of(state) < 0.1


@pytest.mark.parametrize("calls", [1, 2])
def test_a_fresh_model_starts_from_its_batches(calls):
    def twice(params, batch):
        return loss(params, batch, calls)

    outputs, grads, _ = steps(FRESH, 1, twice, size=256)
    expected, (output, _) = jax.grad(twice, has_aux=True)(
        FRESH["params"], (X, FRESH["batch_stats"])
    )
    assert_close(
        (outputs[0], jax.tree.map(lambda x: x[0], grads)), (output, expected), **LOOSE
    )


@pytest.mark.parametrize("factor", [1e-4, jnp.nan])
def test_running_averages_that_the_batch_refutes_are_left(factor):
    stats = optax.tree.scale(factor, SAVED["batch_stats"])
    outputs, _, _ = steps({**SAVED, "batch_stats": stats}, 1, size=256)
    assert_close(outputs[0], Net().apply(SAVED, X), rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("calls", [1, 5])
def test_a_few_calls_do_not_make_a_model_pretrained(calls):
    _, (_, stats) = loss(FRESH["params"], (X, FRESH["batch_stats"]), calls)
    outputs, _, _ = steps({**FRESH, "batch_stats": stats}, 1, size=256)
    assert_close(outputs[0], Net().apply(FRESH, X, True, mutable=True)[0], **LOOSE)


def test_a_second_call_follows_its_own_model_and_not_one_between():
    other = optax.tree.scale(1.5, SAVED["batch_stats"])

    def three_calls(params, batch):
        first, (_, stats) = loss(params, batch)
        between, _ = loss(params, (batch[0], other))
        second, aux = loss(params, (batch[0], stats))
        return first + between + second, aux

    assert_close(steps(SAVED, 1, three_calls)[0][0], Net().apply(SAVED, X[:1]), **LOOSE)


def test_strict_promotion():
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        adopted = compjax.linen.adopt(Net().apply, SAVED, [X])
        assert_close(steps(adopted, 1)[0][0], Net().apply(SAVED, X[:1]), **LOOSE)


def test_at_rate_one_the_gradient_is_still_the_plain_one():
    _, grads, _ = steps(SAVED, 1, size=4, rate=1)
    expected, _ = jax.grad(loss, has_aux=True)(
        SAVED["params"], (X[:4], SAVED["batch_stats"])
    )
    assert_close(jax.tree.map(lambda x: x[0], grads), expected, **LOOSE)


def test_shards_with_their_own_running_averages_start_alike():
    estimator = compjax.gradient_estimator(loss, has_aux=True, axis_name="data")
    params, stats = SAVED["params"], SAVED["batch_stats"]
    each = jax.tree.map(lambda x: jnp.stack([0.5 * x, 1.5 * x]), stats)

    @jax.jit
    @jax.shard_map(
        mesh=cpu_mesh(2), in_specs=(P(), P("data"), P("data")), out_specs=P()
    )
    def step(state, x, stats):
        stats = jax.tree.map(lambda x: x[0], stats)
        return estimator.value_and_grad(params, (x, stats), state)[2]

    state = step(estimator.init(params, (X[:1], stats)), X[:2], each)
    assert_close(state.estimates["first"].value, tuple(stats["first"].values()))


def test_nnx():
    model = nnx.Sequential(nnx.BatchNorm(3, rngs=nnx.Rngs(0)))
    nnx.update(model, trained(nnx.state(model)))
    expected, model = evaluated(model, X[:1]).sum(), compjax.nnx.convert(model)
    grad_fn = compjax.nnx.CompositionalGrad(
        lambda m, x: m(x).sum(1).mean(), model, X[:1]
    )
    value, grads = grad_fn(model, X[:1])
    assert_close(value, expected)
    assert optax.tree.norm(grads) > 0


def test_the_rounding_of_a_named_mean_does_not_look_like_training():
    layer, stats = eqx.nn.make_with_state(compjax.equinox.FullNorm)(3, "i")

    def loss(w, batch):
        return jnp.sin(
            jax.vmap(layer, (0, None), (0, None), "i")(w * batch[0], batch[1])[0]
        ).mean()

    estimator, batch = (
        compjax.gradient_estimator(loss),
        (X[:41], stats),
    )  # 41 * (1 / 41) < 1
    state = jax.jit(estimator.value_and_grad)(1.0, batch, estimator.init(1.0, batch))[2]
    assert_close(state.estimates[0].value[0], X[:41].mean(0))


@pytest.mark.parametrize("mode", ["batch", "ema"])
def test_equinox(mode):
    model, stats = old = equinox_model(mode)

    def loss(w, batch):
        call = jax.vmap(compjax.equinox.convert(model), (0, None), (0, None), "i")
        output, _ = call(w * batch[0], batch[1])
        return jnp.sin(output).mean(), output

    x, estimator = X[:1, :, None], compjax.gradient_estimator(loss, has_aux=True)
    state = estimator.init(1.0, (x, stats))
    (_, output), grads, _ = estimator.value_and_grad(1.0, (x, stats), state)
    assert_close(output, inference(old, x.swapaxes(1, 2)), **LOOSE)
    assert grads != 0
