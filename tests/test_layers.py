"""Outside a transformation, each FullNorm is its framework's BatchNorm."""

import subprocess
import sys

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import compjax
from tests.helpers import X, assert_close, cpu_mesh, normal

eqx = pytest.importorskip("equinox")
nnx = pytest.importorskip("flax.nnx")
nn = pytest.importorskip("flax.linen")

INPUT = 2 * normal(0, 4, 3, 3) + 1
WEIGHTS = normal(1, 4, 3, 3)
RANDOM = nn.initializers.normal(1.0)


def linen_step(cls, x, mask=None, wrap=lambda f: f, **options):
    """The output, the variables after one call, and the gradients."""
    layer = cls(**{"use_running_average": False, **options})
    variables = layer.init(jax.random.key(0), x)

    def call(params, x):
        y, new = layer.apply(
            {**variables, "params": params}, x, mask=mask, mutable=True
        )
        return y, new

    return differentiate(wrap(call), variables.get("params", {}), x)


def nnx_step(cls, x, mask=None, wrap=lambda f: f, **options):
    layer = cls(x.shape[options.get("axis", -1)], rngs=nnx.Rngs(0), **options)
    graph, params, rest = nnx.split(layer, nnx.Param, ...)

    def call(params, x):
        layer = nnx.merge(graph, params, rest, copy=True)
        return layer(x, mask=mask), nnx.state(layer)

    return differentiate(wrap(call), params, x)


def differentiate(call, params, x):
    def loss(params, x):
        y, state = call(params, x)
        return jnp.sum(y.real * WEIGHTS.ravel()[: y.size].reshape(y.shape)), (y, state)

    grads, outputs = jax.jit(jax.grad(loss, (0, 1), has_aux=True))(params, x)
    return *outputs, grads


FLAX = {
    "linen": (linen_step, nn.BatchNorm, compjax.linen.FullNorm),
    "nnx": (nnx_step, nnx.BatchNorm, compjax.nnx.FullNorm),
}


def named_vmap(call):
    return jax.vmap(call, (None, 0), axis_name="i")


def shards(call):
    def stacked(params, x):
        y, state = call(params, x)
        return y, jax.tree.map(lambda leaf: leaf[None], state)

    specs = {"in_specs": (P(), P("i")), "out_specs": P("i")}
    return jax.shard_map(stacked, mesh=cpu_mesh(4, "i"), check_vma=False, **specs)


ARGUMENTS = [
    {},
    {"axis": 0, "momentum": 0.5, "epsilon": 0.1},
    {"axis": 1, "scale_init": RANDOM, "bias_init": RANDOM, "use_fast_variance": False},
    {"use_scale": False, "bias_init": RANDOM},
    {"use_bias": False, "scale_init": RANDOM},
    {"use_scale": False, "use_bias": False, "x": INPUT.astype("bfloat16")},
    {"use_running_average": True},
    {"mask": (np.arange(4) < 3)[:, None, None]},
    {"mask": WEIGHTS > 0},
    {"dtype": jnp.bfloat16},
    {"param_dtype": jnp.bfloat16, "x": INPUT.astype("bfloat16")},
    {"x": INPUT.astype("float16")},
    {"x": INPUT + 1j * WEIGHTS},
    {"axis_name": "i", "wrap": named_vmap},
    {"axis_name": "i", "wrap": shards, "axis_index_groups": [[0, 1], [2, 3]]},
]
LINEN_ONLY = [
    {"axis": (-1, 0), "scale_init": RANDOM},
    {
        "force_float32_reductions": False,
        "dtype": jnp.bfloat16,
        "param_dtype": jnp.bfloat16,
    },
]


def assert_same(found, expected):
    chex.assert_trees_all_equal_shapes_and_dtypes(found, expected)
    half = any(x.dtype.itemsize == 2 for x in jax.tree.leaves(found))
    found, expected = jax.tree.map(lambda x: np.asarray(x, complex), (found, expected))
    tolerance = 0.06 if half else 2e-5
    assert_close(found, expected, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize(
    ("framework", "arguments"),
    [(name, a) for name in FLAX for a in ARGUMENTS]
    + [("linen", a) for a in LINEN_ONLY],
    ids=lambda value: value if isinstance(value, str) else "-".join(value),
)
def test_flax_layers_match_batch_norm(framework, arguments):
    step, batch_norm, full_norm = FLAX[framework]
    arguments = {"x": INPUT, **arguments}
    grouped = framework == "nnx" and "axis_index_groups" in arguments
    if grouped and jax.__version_info__[:2] == (0, 11):
        pytest.skip("XLA crashes compiling this, for NNX's own BatchNorm too")
    if framework == "nnx" and jnp.iscomplexobj(arguments["x"]):
        # NNX's BatchNorm cannot store the complex mean either.
        with pytest.raises((Warning, TypeError, ValueError)):
            step(batch_norm, **arguments)
        return
    assert_same(step(full_norm, **arguments), step(batch_norm, **arguments))


def equinox_step(cls, x, axis_name="i", **options):
    layer, state = eqx.nn.make_with_state(cls)(3, axis_name, **options)
    params, static = eqx.partition(layer, eqx.is_inexact_array)
    params = jax.tree.map(lambda p: p + WEIGHTS[0, 0].astype(p.dtype), params)

    def call(params, x):
        mapped = eqx.combine(params, static)
        for name in (axis_name,) if axis_name == "i" else axis_name:
            mapped = jax.vmap(mapped, (0, None), (0, None), axis_name=name)
        y, new = mapped(x, mapped(2 * x, state)[1])
        served, _ = eqx.combine(params, static)(
            x.reshape(-1, 3)[0], new, inference=True
        )
        return y, (jax.tree.leaves(new), served)

    return jax.tree.leaves(differentiate(call, params, x))


@pytest.mark.parametrize(
    "arguments",
    [
        {},
        {"x": INPUT[..., 0]},
        {"eps": 0.1, "momentum": 0.5},
        {"channelwise_affine": False},
        {"inference": True},
        {"dtype": jnp.bfloat16, "x": INPUT.astype("bfloat16"), "momentum": 0.5},
        {"axis_name": ("i", "j")},
    ],
    ids="-".join,
)
def test_the_equinox_layer_matches_batch_norm(arguments):
    arguments = {"x": INPUT, **arguments}
    assert_same(
        equinox_step(compjax.equinox.FullNorm, **arguments),
        equinox_step(eqx.nn.BatchNorm, mode="batch", **arguments),
    )


def running(framework, state):
    names = state["batch_stats"] if framework == "linen" else nnx.to_pure_dict(state)
    return names["mean"][0], names["var"][0]


@pytest.mark.parametrize("framework", FLAX)
@pytest.mark.parametrize(
    ("x", "mask", "expected"),
    [
        (10_000 + np.arange(4.0), None, (10_001.5, 1.25)),
        (np.float16([-300, 300]), None, (0, 90_000)),
        (np.array([1, 2, 3, np.nan]), np.arange(4) < 3, (2, 2 / 3)),
        (np.array([1, 2, 3, 1e30]), np.arange(4) < 3, (2, 2 / 3)),
        (X, X < 0, (0, 1)),  # The running averages stay where they began.
    ],
)
def test_inputs_that_flax_gets_wrong(framework, x, mask, expected):
    step, _, full_norm = FLAX[framework]
    mask = None if mask is None else mask[:, None]
    y, state, grads = step(full_norm, jnp.asarray(x)[:, None], mask, momentum=0.0)
    assert_close(running(framework, state), expected)
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves((y, grads)))


@pytest.mark.parametrize("framework", FLAX)
def test_a_bad_batch_spares_the_running_averages(framework):
    step, _, full_norm = FLAX[framework]
    _, state, _ = step(full_norm, jnp.array([[np.inf], [0.0]]))
    assert running(framework, state) == (0, 1)


@pytest.mark.parametrize("framework", FLAX)
def test_inference_before_training_is_the_identity(framework):
    step, _, full_norm = FLAX[framework]
    y = X[:, None]
    for _ in range(10):
        y = step(full_norm, y, use_running_average=True)[0]
    assert_close(y, X[:, None], rtol=1e-4)


def test_importing_compjax_imports_no_framework():
    code = "import compjax, sys; assert not {'flax', 'equinox'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
