"""`adopt` keeps a model's function, and gives it the new data's statistics."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.sharding import PartitionSpec as P

import compjax
from tests.helpers import assert_close, cpu_mesh, normal

eqx = pytest.importorskip("equinox")
nnx = pytest.importorskip("flax.nnx")
nn = pytest.importorskip("flax.linen")

X = 3 * normal(0, 12, 5, 3) + 2
RAGGED = [X[:7], X[7:11], X[11:]]
LOOSE = {"rtol": 1e-4, "atol": 1e-4}


def trained(tree):
    """Positive random values in place of a fresh model's."""
    leaves, structure = jax.tree.flatten(tree)
    return structure.unflatten(
        0.5 + abs(normal(i, *x.shape)).astype(x.dtype) if eqx.is_inexact_array(x) else x
        for i, x in enumerate(leaves)
    )


def moments(x, where=True):
    x, where = np.asarray(x, float), np.broadcast_to(where, x.shape)
    axes = tuple(range(x.ndim - 1))
    return {"mean": x.mean(axes, where=where), "var": x.var(axes, where=where)}


class Net(nn.Module):
    @nn.compact
    def __call__(self, x, train=False):
        x = nn.Dense(4)(nn.tanh(nn.BatchNorm(not train, name="first")(x) / 9))
        self.sow("intermediates", "hidden", x)
        return nn.BatchNorm(not train, name="second")(x)


def adopt(model, batches=RAGGED, variables=None, forward=None, **options):
    """The variables before and after, once the function is seen to be the same."""
    variables = variables or trained(model.init(jax.random.key(0), X))
    forward = forward or model.apply
    new = compjax.linen.adopt(forward, variables, batches, **options)
    chex.assert_trees_all_equal_shapes_and_dtypes(new, variables)
    unseen = normal(1, *X.shape)
    assert_close(model.apply(new, unseen), model.apply(variables, unseen), **LOOSE)
    return variables, new


@pytest.mark.parametrize("convert", [lambda x: x, compjax.linen.convert])
def test_the_running_averages_are_those_of_all_the_data(convert):
    old, new = adopt(convert(Net()))
    output, kept = Net().apply(old, X, mutable="intermediates")
    hidden = kept["intermediates"]["hidden"][0]
    expected = {"first": moments(X), "second": moments(hidden)}
    assert_close(new["batch_stats"], expected, **LOOSE)
    # So training on all of it starts from the pretrained function.
    assert_close(Net().apply(new, X, True, mutable=True)[0], output, **LOOSE)


@settings(max_examples=8)
@given(st.floats(-100, 100), st.floats(0.01, 100), st.integers(1, 11))
def test_any_shift_and_any_split(offset, factor, cut):
    x, layer = np.float32(offset) + np.float32(factor) * X, nn.BatchNorm(True)
    old = trained(layer.init(jax.random.key(0), x))
    new = compjax.linen.adopt(layer.apply, old, [x[:cut], x[cut:]])
    assert_close(new["batch_stats"], moments(x), rtol=2e-3, atol=1e-4)
    assert_close(layer.apply(new, x), layer.apply(old, x), rtol=1e-3, atol=1e-3)


def test_one_pass_over_a_loader_that_reuses_its_buffer(capsys):
    pytest.importorskip("tqdm")

    def loader():
        buffer = np.empty((2, 5, 3), np.float32)
        for buffer[...] in np.split(X, 6):
            yield buffer

    _, new = adopt(Net(), loader(), progress=True)
    assert_close(new["batch_stats"]["first"], moments(X), **LOOSE)
    assert "adopt" in capsys.readouterr().err


@pytest.mark.parametrize("epsilon", [1e-5, 0])
def test_dead_channels(epsilon):
    """One was dead and stays so, one dies, and one comes alive."""
    layer, x = nn.BatchNorm(True, epsilon=epsilon), X.at[..., :2].set(1.0)
    old = trained(layer.init(jax.random.key(0), x))
    if epsilon:
        old["batch_stats"] = {"mean": jnp.ones(3), "var": jnp.array([0.0, 2.0, 0.0])}
    new = compjax.linen.adopt(layer.apply, old, [x])
    assert_close(layer.apply(new, X), layer.apply(old, X), rtol=1e-4, atol=1e-2)
    assert_close(new["batch_stats"]["var"][2], X[..., 2].var())


def test_masked_values_do_not_count_and_a_feature_with_none_is_kept():
    layer, mask = nn.BatchNorm(True), (normal(2, *X.shape) > 0).at[..., 0].set(False)
    mask = mask.at[:7].set(False)
    padded = jnp.where(mask, X, jnp.nan)
    batches = [(padded[:7], mask[:7]), (padded[7:], mask[7:])]
    old, new = adopt(
        layer, batches, forward=lambda v, b: layer.apply(v, b[0], mask=b[1])
    )
    for key, value in moments(X[..., 1:], mask[..., 1:]).items():
        assert_close(new["batch_stats"][key][1:], value, **LOOSE)
        assert new["batch_stats"][key][0] == old["batch_stats"][key][0]


def test_a_layer_called_twice_pools_its_calls():
    class Twice(nn.Module):
        @nn.compact
        def __call__(self, x):
            layer = nn.BatchNorm(True, name="shared")
            return layer(x), layer(2 * x[:, :1])

    both = jnp.concatenate([X, 2 * X[:, :1]], 1)
    assert_close(adopt(Twice())[1]["batch_stats"]["shared"], moments(both), **LOOSE)


class Block(nn.Module):
    @nn.compact
    def __call__(self, x, _):
        return nn.tanh(nn.BatchNorm(True, name="norm")(x) / 9), x


def scanned(**options):
    return nn.Sequential(
        [
            lambda x: (x, None),
            nn.scan(
                nn.remat(Block), split_rngs={"params": False}, length=3, **options
            )(),
        ]
    )


@pytest.mark.parametrize("by_example", [False, True])
def test_scanned_layers_each_get_their_own(by_example):
    model = scanned(variable_axes={"params": 0, "batch_stats": 0})
    forward = jax.vmap(model.apply, (None, 0)) if by_example else jax.jit(model.apply)
    old, new = adopt(model, forward=forward)
    expected = jax.tree.map(
        lambda *x: np.stack(x), *map(moments, model.apply(old, X)[1])
    )
    assert_close(
        jax.tree.leaves(new["batch_stats"]), jax.tree.leaves(expected), **LOOSE
    )


def test_a_layer_that_a_scan_shares_pools_its_iterations():
    model = scanned(variable_broadcast=["params", "batch_stats"])
    old, new = adopt(model)
    expected = jax.tree.leaves(moments(model.apply(old, X)[1]))
    assert_close(jax.tree.leaves(new["batch_stats"]), expected, **LOOSE)


def test_weights_that_a_scan_shares_among_its_running_averages():
    model = scanned(variable_broadcast="params", variable_axes={"batch_stats": 0})
    with pytest.raises(ValueError, match="norm' shares its weights"):
        adopt(model)


def test_a_forward_under_shard_map():
    specs = {"in_specs": (P(), P("data")), "out_specs": P("data")}
    forward = jax.shard_map(Net().apply, mesh=cpu_mesh(2), **specs)
    _, new = adopt(Net(), [X[:8], X[8:]], forward=forward)
    assert_close(jax.device_get(new["batch_stats"]["first"]), moments(X), **LOOSE)


def test_boxed_and_frozen_variables():
    from flax.core import freeze

    boxed = nn.with_partitioning(nn.initializers.ones, (None,))
    layer = nn.BatchNorm(True, scale_init=boxed)
    _, new = adopt(layer, variables=freeze(trained(layer.init(jax.random.key(0), X))))
    assert_close(dict(new["batch_stats"]), moments(X), **LOOSE)


@pytest.mark.parametrize("missing", ["scale", "bias"])
def test_a_layer_that_cannot_keep_its_function_is_named(missing):
    model = nn.Sequential([nn.BatchNorm(True, **{f"use_{missing}": False})])
    with pytest.raises(ValueError, match=f"'layers_0' has no {missing}.*Give it"):
        adopt(model)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"batches": []}, "is empty"),
        ({"batches": {"x": X}}, r"pass \[batch\]"),
        ({"batches": [X, X * jnp.nan]}, "'first' are not finite"),
        ({"forward": lambda v, x: x}, "called no BatchNorm"),
        (
            {"forward": lambda v, x: Net().apply(v, x, True, mutable=True)},
            "'first' is in training mode",
        ),
        (
            {"forward": lambda v, x: Net().apply(optax.tree.scale(2, v), x)},
            "'first' ran with other running averages",
        ),
    ],
)
def test_bad_input(change, message):
    with pytest.raises((TypeError, ValueError), match=message):
        adopt(Net(), **change)


def nnx_model(**options):
    rngs = nnx.Rngs(0)
    shared = nnx.BatchNorm(3, rngs=rngs, **options)
    model = nnx.Sequential(
        nnx.BatchNorm(3, rngs=rngs),
        nnx.Dropout(0.5, rngs=rngs),
        nnx.tanh,
        shared,
        shared,
    )
    nnx.update(
        model,
        trained(nnx.state(model, nnx.Param, nnx.BatchStat)[0]),
        trained(nnx.state(model, nnx.BatchStat)),
    )
    return model


def evaluated(model, x):
    model = nnx.clone(model)
    model.eval()
    return model(x)


def test_nnx():
    model = nnx_model()
    model.layers[0].mean.set_value(np.array(model.layers[0].mean[...]))  # As loaded.
    before = jax.tree.map(np.array, nnx.state(model, nnx.BatchStat))
    new = compjax.nnx.adopt(evaluated, model, RAGGED)
    assert nnx.graphdef(new) == nnx.graphdef(model)
    assert_close(nnx.state(model, nnx.BatchStat), before)
    assert_close(evaluated(new, X - 1), evaluated(model, X - 1), **LOOSE)
    hidden = nnx.tanh(model.layers[0](X, True))
    inputs = X, jnp.concatenate([hidden, model.layers[3](hidden, True)])
    for layer, x in zip((new.layers[0], new.layers[4]), inputs, strict=True):
        assert_close(
            {"mean": layer.mean[...], "var": layer.var[...]}, moments(x), **LOOSE
        )


def test_nnx_refusals():
    with pytest.raises(ValueError, match="'layers/3' has no scale"):
        compjax.nnx.adopt(evaluated, nnx_model(use_scale=False), RAGGED)
    model = nnx_model()
    model.layers[3].scale = model.layers[0].scale
    with pytest.raises(ValueError, match="'layers/0' and 'layers/3' share a variable"):
        compjax.nnx.adopt(evaluated, model, RAGGED)


def equinox_model(mode, **options):
    def make():
        return eqx.nn.Sequential([eqx.nn.BatchNorm(3, "i", mode=mode, **options)])

    model, state = eqx.nn.make_with_state(make)()
    call = jax.vmap(model, (0, None), (0, None), axis_name="i")
    for seed in range(3):
        _, state = call(normal(seed, 4, 3, 5), state)
    return trained(model), state


def inference(variables, x):
    model, state = variables
    call = jax.vmap(eqx.nn.inference_mode(model), (0, None), (0, None))
    return call(x.swapaxes(1, 2), state)[0]


@pytest.mark.parametrize("mode", ["batch", "ema"])
def test_equinox(mode):
    old = equinox_model(mode)
    model, state = new = compjax.equinox.adopt(inference, old, RAGGED)
    chex.assert_trees_all_equal_structs(new, old)
    assert_close(inference(new, X - 1), inference(old, X - 1), **LOOSE)
    converted = compjax.equinox.convert(model)
    call = jax.vmap(converted, (0, None), (0, None), axis_name="i")
    output, state = call(X.swapaxes(1, 2), state)
    assert_close(output, inference(old, X), **LOOSE)
    assert_close(inference((model, state), X), output, **LOOSE)


def test_equinox_without_weights():
    with pytest.raises(ValueError, match=r"'layers.*0.*' has no scale"):
        compjax.equinox.adopt(
            inference, equinox_model("batch", channelwise_affine=False), RAGGED
        )
