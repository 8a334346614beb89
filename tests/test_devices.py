"""One global batch gives one answer, however it is split over devices."""

import functools
import re

import chex
import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import compjax
from tests.helpers import assert_close, cpu_mesh, normal, values

PARAMS = {"w": normal(0, 4, 4) / 2, "b": normal(1, 4)}
# On four devices, the first mask leaves one shard full, two unequal and one empty.
MASKS = np.array([[1, 1, 1, 0, 0, 1, 0, 0], [0, 0, 0, 0, 1, 1, 1, 1], [1, 0] * 4], bool)
BATCHES = [(normal(k + 2, 8, 4), mask) for k, mask in enumerate(MASKS)]


def loss(params, batch, axis_name=None):
    x, mask = batch
    named = {"axis_name": axis_name}
    h = jnp.tanh(x * params["b"]) @ params["w"]
    h = compjax.standardize(h, 0, where=mask[:, None], epsilon=0.1, **named)
    h = h * compjax.moments(h, 0, **named)[1] - compjax.logmeanexp(
        h, 0, where=mask[:, None], **named
    )
    return compjax.mean(jnp.sin(h).sum(1), where=mask, **named) + jnp.mean(jnp.cos(h))


def make_step(loss=loss, **options):
    tx = compjax.compositional_grad(loss, BATCHES[0], warmup_steps=0, **options)
    return tx.init, lambda params, state, batch: tx.update(
        None, state, params, batch=batch
    )


def run(init, step, params=PARAMS, place=lambda batch: batch):
    """Each step's gradient and state, which holds the loss."""
    state, results = init(params), []
    for batch in BATCHES:
        grads, state = step(params, state, place(batch))
        results.append(jax.tree.leaves(jax.device_get((grads, state))))
    return results


@functools.cache
def on_one_device():
    init, step = make_step()
    return run(init, jax.jit(step))


def put(tree, mesh, *spec):
    return jax.device_put(tree, NamedSharding(mesh, P(*spec)))


def under_jit(n, kind=AxisType.Auto, shard_params=False):
    mesh, (init, step) = cpu_mesh(n, kind=kind), make_step()
    with jax.set_mesh(mesh):
        params = put(PARAMS, mesh, *["data"] * shard_params)
        return run(init, jax.jit(step), params, lambda batch: put(batch, mesh, "data"))


def with_sharded_features(n):
    """On an explicit mesh, the statistics themselves are sharded."""
    mesh, (init, step) = (
        cpu_mesh(n, kind=AxisType.Explicit),
        make_step(explicit_features),
    )
    with jax.set_mesh(mesh):
        return run(init, jax.jit(step))


def explicit_features(params, batch):
    w = jax.sharding.reshard(params["w"], P(None, "data"))
    return loss({**params, "w": w}, batch)


def shard_map_around(n, check_vma=True, shard_params=False):
    def gathered(params, batch):
        gather = functools.partial(jax.lax.all_gather, axis_name="data", tiled=True)
        return loss(jax.tree.map(gather, params), batch)

    init, step = make_step(gathered if shard_params else loss, axis_name="data")
    spec = P("data") if shard_params else P()
    specs = {"in_specs": (spec, P(), P("data")), "out_specs": (spec, P())}
    return run(
        init,
        jax.jit(jax.shard_map(step, mesh=cpu_mesh(n), check_vma=check_vma, **specs)),
    )


def shard_map_inside(n):
    @jax.shard_map(mesh=cpu_mesh(n), in_specs=(P(), P("data")), out_specs=P())
    def sharded(params, batch):
        return jax.lax.pmean(loss(params, batch, "data"), "data")

    init, step = make_step(sharded)
    return run(init, jax.jit(step))


def mapped(n, transform):
    init, step = make_step(axis_name="data")
    step = transform(step, in_axes=(None, None, 0), axis_name="data")

    def first_replica(*args):
        replicas = jax.device_get(step(*args))
        assert all((x == x[0]).all() for x in jax.tree.leaves(replicas))
        return jax.tree.map(lambda x: x[0], replicas)

    def place(batch):
        return jax.tree.map(lambda x: x.reshape(n, -1, *x.shape[1:]), batch)

    return run(init, first_replica, place=place)


WAYS = {
    "automatic mesh": under_jit,
    "explicit mesh": functools.partial(under_jit, kind=AxisType.Explicit),
    "shard_map around": shard_map_around,
    "shard_map inside": shard_map_inside,
    "pmap": functools.partial(
        mapped, transform=functools.partial(jax.pmap, backend="cpu")
    ),
    "vmap": functools.partial(
        mapped, transform=lambda *a, **k: jax.jit(jax.vmap(*a, **k))
    ),
}
VARIANTS = {
    "unchecked shard_map": functools.partial(shard_map_around, check_vma=False),
    "sharded parameters": functools.partial(under_jit, shard_params=True),
    "parameters split by shard_map": functools.partial(
        shard_map_around, shard_params=True
    ),
    "sharded statistics": with_sharded_features,
}


@pytest.mark.parametrize(
    ("way", "devices"),
    [(w, 4) for w in WAYS | VARIANTS]
    + [pytest.param(w, n, marks=pytest.mark.slow) for w in WAYS for n in (1, 2)],
)
def test_loss_gradient_and_state_do_not_depend_on_the_devices(way, devices):
    assert_close((WAYS | VARIANTS)[way](devices), on_one_device(), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(("last", "expected"), [(True, (3, 3.5)), (False, (2, 2 / 3))])
def test_unequal_shards_count_by_their_values(last, expected):
    def variance(w, batch):
        return compjax.moments(w * batch[0], where=batch[1])[1]

    batch = jnp.array([1.0, 2, 3, 6, 9, 9]), jnp.array([1, 1, 1, last, 0, 0], bool)
    estimator = compjax.gradient_estimator(variance, axis_name="data", rate=1)
    specs = {"in_specs": (P(), P("data"), P()), "out_specs": P()}
    step = jax.jit(jax.shard_map(estimator.value_and_grad, mesh=cpu_mesh(2), **specs))
    _, grads, state = step(1.0, batch, estimator.init(1.0, batch))
    assert_close((values(state), grads), ([expected], 2 * expected[1]))


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize(
    "spec",
    [("rows",), (("rows", "model"),), ("rows", "model"), (None, "rows", "model")],
)
def test_moments_on_a_mesh_with_two_axes(kind, spec):
    devices, x = jax.devices("cpu"), 1e4 + normal(0, 4, 6, 2)
    mesh = jax.make_mesh((2, 2), ("rows", "model"), (kind,) * 2, devices=devices)
    with jax.set_mesh(mesh):
        found = compjax.moments(put(x, mesh, *spec), (0, 1))
    exact = np.asarray(x, float)
    assert_close(found, (exact.mean((0, 1)), exact.var((0, 1))), rtol=1e-3)


def test_a_function_that_was_traced_without_the_axis_is_pooled_with_it():
    inner = jax.jit(jax.checkpoint(lambda x: jax.lax.map(compjax.mean, x[None])[0]))
    x = jnp.array([[1.0, 2.0], [3.0, 6.0]])
    jax.vmap(inner, axis_name="data")(x)
    estimator = compjax.gradient_estimator(lambda w, x: inner(w * x), axis_name="data")
    step = jax.vmap(estimator.value_and_grad, (None, 0, None), None, axis_name="data")
    assert step(1.0, x, estimator.init(1.0, x[0]))[0] == 3
    assert jax.vmap(inner, axis_name="data")(x).tolist() == [1.5, 4.5]


def test_an_axis_that_is_not_bound():
    init, step = make_step(axis_name="data")
    with pytest.raises(NameError, match="leave axis_name out"):
        step(PARAMS, init(PARAMS), BATCHES[0])


def test_a_state_saved_on_one_mesh_restores_on_another(tmp_path):
    (init, step), four, two = make_step(), cpu_mesh(4), cpu_mesh(2)
    _, state = jax.jit(step)(
        PARAMS, put(init(PARAMS), four), put(BATCHES[0], four, "data")
    )
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "state", state)
        checkpointer.wait_until_finished()
        restored = checkpointer.restore(tmp_path / "state", put(init(PARAMS), two))
    chex.assert_trees_all_equal(jax.device_get(restored), jax.device_get(state))
    result = jax.jit(step)(PARAMS, restored, put(BATCHES[1], two, "data"))
    assert result[1].steps.sharding.num_devices == 2
    assert_close(
        jax.tree.leaves(jax.device_get(result)),
        on_one_device()[1],
        atol=1e-5,
        rtol=1e-4,
    )


def network_step(norm, axis_name):
    """A compiled SGD step of three normalised layers, and its arguments."""
    nn = pytest.importorskip("flax.linen")
    tracked = norm == "FullNorm"

    class Network(nn.Module):
        @nn.compact
        def __call__(self, x):
            for _ in range(3):
                options = {
                    "use_running_average": False,
                    "use_fast_variance": norm == "fast",
                }
                x = nn.BatchNorm(axis_name=None if tracked else axis_name, **options)(
                    nn.Dense(4)(x)
                )
                x = jnp.tanh(x)
            return x

    model, x = Network(), BATCHES[0][0]
    variables = model.init(jax.random.key(0), x)
    model = compjax.linen.convert(model) if tracked else model

    def loss(params, x):
        y, new = model.apply({**variables, "params": params}, x, mutable="batch_stats")
        value = jnp.mean((y - x) ** 2)
        return jax.lax.pmean(
            value, axis_name
        ) if axis_name and not tracked else value, new

    estimator = compjax.gradient_estimator(
        loss, has_aux=True, axis_name=axis_name, warmup_steps=0
    )

    def step(params, x, state):
        if tracked:
            return estimator.value_and_grad(params, x, state)[:2]
        return jax.value_and_grad(loss, has_aux=True)(params, x)

    mesh = cpu_mesh(4)
    if axis_name:
        step = jax.shard_map(
            step, mesh=mesh, in_specs=(P(), P("data"), P()), out_specs=P()
        )
    state = estimator.init(variables["params"], x) if tracked else ()
    args = put(variables["params"], mesh), put(x, mesh, "data"), put(state, mesh)
    return jax.jit(step).lower(*args).compile(), args


def collectives(compiled):
    kinds = "all-reduce|all-gather|all-to-all|reduce-scatter|collective-permute"
    return len(re.findall(rf" (?:{kinds})(?:-start)?\(", compiled.as_text()))


@pytest.mark.parametrize("axis_name", [None, "data"])
def test_full_norm_is_synchronised_batch_norm_with_no_more_collectives(axis_name):
    ours, args = network_step("FullNorm", axis_name)
    theirs, their_args = network_step("centred", axis_name)
    assert_close(ours(*args), theirs(*their_args), atol=1e-5)
    # Flax's default variance, which can cancel, takes as few.
    assert 0 < collectives(ours) <= collectives(network_step("fast", axis_name)[0])
