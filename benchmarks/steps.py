"""Training steps in pairs: the plain one, compjax's, and a batch for both.

A step is ``(function, carry)``, where ``function(carry, batch)`` gives the next carry.
"""

import functools

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from flax import nnx

import compjax
from compjax import losses

KEY, SGD = jax.random.key(0), optax.sgd(1e-4, momentum=0.9)


def descend(params, grads, state):
    updates, state = SGD.update(grads, state)
    return optax.apply_updates(params, updates), state


def steps(plain_loss, loss, params, batch, stats=(), estimator=False):
    """The steps for losses that return ``(loss, stats)``."""

    def plain(carry, batch):
        params, state, stats, _ = carry
        gradient = jax.value_and_grad(plain_loss, has_aux=True)
        (value, stats), grads = gradient(params, (batch, stats))
        return *descend(params, grads, state), stats, value

    head = compjax.compositional_grad(loss, (batch, stats), has_aux=True)
    tx, core = optax.chain(head, SGD), compjax.gradient_estimator(loss, has_aux=True)

    def chained(carry, batch):
        params, state = carry
        updates, state = tx.update(None, state, params, batch=(batch, state[0].aux))
        return optax.apply_updates(params, updates), state

    def by_hand(carry, batch):
        params, state, stats, _, tracking = carry
        (value, stats), grads, tracking = core.value_and_grad(
            params, (batch, stats), tracking
        )
        return *descend(params, grads, state), stats, value, tracking

    carry = params, SGD.init(params), stats, jnp.zeros(())
    if estimator:
        ours = by_hand, (*carry, core.init(params, (batch, stats)))
    else:
        ours = chained, (params, (head.init(params)._replace(aux=stats), carry[1]))
    return (plain, carry), ours, batch


def linen(layer, depth, shape, **options):
    model = nn.Sequential(
        [f for _ in range(depth) for f in (layer(), nn.BatchNorm(False), nn.relu)]
    )
    x = jax.random.normal(KEY, shape)
    variables = jax.jit(model.init)(KEY, x)

    def loss(model, params, batch):
        y, new = model.apply(
            {"params": params, "batch_stats": batch[1]}, batch[0], mutable="batch_stats"
        )
        return jnp.mean((y - 1) ** 2), new["batch_stats"]

    pair = (functools.partial(loss, m) for m in (model, compjax.linen.convert(model)))
    return steps(*pair, variables["params"], x, variables["batch_stats"], **options)


def convolutional(batch_size):
    return linen(
        lambda: nn.Conv(16, (3, 3), use_bias=False), 4, (batch_size, 28, 28, 1)
    )


def perceptron(depth, **options):
    return linen(lambda: nn.Dense(96, use_bias=False), depth, (64, 96), **options)


def nnx_perceptron(depth):
    rngs, x = nnx.Rngs(0), jax.random.normal(KEY, (64, 96))
    layers = [
        (nnx.Linear(96, 96, rngs=rngs), nnx.BatchNorm(96, rngs=rngs), nnx.relu)
        for _ in range(depth)
    ]
    model = nnx.Sequential(*sum(layers, ()))

    def loss(model, x):
        return jnp.mean((model(x) - 1) ** 2)

    def build(model, grad_fn):
        graph, state = nnx.split(
            (model, nnx.Optimizer(model, SGD, wrt=nnx.Param), grad_fn)
        )

        def step(state, x):
            model, optimizer, grad_fn = objects = nnx.merge(graph, state)
            optimizer.update(model, (grad_fn or nnx.value_and_grad(loss))(model, x)[1])
            return nnx.state(objects)

        return step, state

    converted = compjax.nnx.convert(model)
    return (
        build(model, None),
        build(converted, compjax.nnx.CompositionalGrad(loss, converted, x)),
        x,
    )


def equinox_perceptron(depth):
    def layer(key):
        norm = eqx.nn.BatchNorm(96, "batch", mode="batch")
        return eqx.nn.Linear(96, 96, key=key), norm, eqx.nn.Lambda(jax.nn.relu)

    layers = sum(map(layer, jax.random.split(KEY, depth)), ())
    model, stats = eqx.nn.make_with_state(eqx.nn.Sequential)(layers)
    params, structure = jax.tree.flatten(eqx.filter(model, eqx.is_inexact_array))

    def loss(convert, params, batch):
        network = convert(eqx.combine(structure.unflatten(params), model))
        y, stats = jax.vmap(network, (0, None), (0, None), axis_name="batch")(*batch)
        return jnp.mean((y - 1) ** 2), stats

    pair = (functools.partial(loss, f) for f in (lambda m: m, compjax.equinox.convert))
    return steps(*pair, params, jax.random.normal(KEY, (64, 96)), stats)


def gram(width):
    """The distance of a layer's Gram matrix from the identity."""

    def loss(weights, batch):
        z = batch[0] @ weights
        matrix = compjax.track(z.T @ z / len(z), len(z))
        return jnp.mean((matrix - jnp.eye(width)) ** 2), ()

    weights, x = (jax.random.normal(KEY, s) / 8 for s in ((64, width), (64, 64)))
    return steps(loss, loss, weights, x)


SIZES = {"small": (16, 16, 8), "large": (784, 256, 256)}


def on_perceptron(head, size):
    """``head(outputs, ids)`` on a perceptron with 16 outputs."""
    features, hidden, batch_size = SIZES[size]
    shapes = (features, hidden), (hidden, 16)
    params = [jax.random.normal(KEY, s) / s[0] ** 0.5 for s in shapes]

    def loss(params, batch):
        x, ids = batch[0]
        return head(jax.nn.relu(x @ params[0]) @ params[1], ids), ()

    x = jax.random.normal(jax.random.key(1), (batch_size, features))
    return steps(loss, loss, params, (x, jnp.arange(batch_size)))


def means(markers):
    """A head with that many markers."""

    def head(z, ids):
        values = (compjax.mean(jnp.tanh(z[:, 0] + k)) for k in range(markers))
        return sum(jnp.square(value - 0.5) for value in values) / markers

    return head


def _scored(z, ids):
    return jax.nn.sigmoid(z[:, 0]), ids % 2


def _views(z, ids):
    return z[:, :8], z[:, 8:]


def _first(z, ids):
    return (z[:, 0],)


def _ready(name, inputs, table=False, **options):
    def head(z, ids):
        rows = {"index": ids, "size": 9999} if table else {}
        return jnp.mean(getattr(losses, name)(*inputs(z, ids), **rows, **options))

    return name, head


def _composed(z, ids):
    levels = [
        lambda z, *_: z,
        lambda z, mean, _: (z - mean) ** 2,
        lambda _, v, __: v.prod(),
    ]
    return compjax.compose(levels)(z[:, :2], None)


HEADS = dict(
    [
        ("logmeanexp", lambda z, i: compjax.logmeanexp(z, 0).sum()),
        ("moments", lambda z, i: jnp.log(compjax.moments(z, 0)[1]).sum()),
        ("standardize", lambda z, i: jnp.tanh(compjax.standardize(z, 0)).mean()),
        ("track", lambda z, i: (compjax.track(z.T @ z / len(z), len(z)) ** 2).mean()),
        ("covariance", lambda z, i: (compjax.covariance(z).correlation() ** 2).mean()),
        ("compose", _composed),
        *(
            _ready(name, _first)
            for name in ("mean_variance", "sharpe", "mean_semideviation", "tilted")
        ),
        *(
            _ready(name, _scored)
            for name in ("dice", "tversky", "f_beta", "demographic_parity")
        ),
        _ready("equalized_odds", lambda z, i: (*_scored(z, i), i // 2 % 2)),
        _ready(
            "cox", lambda z, i: (z[:, 0], i % 16, i % 2), grid=jnp.arange(16), size=9999
        ),
        _ready("barlow_twins", _views),
        _ready("vicreg", _views),
        _ready("coral", _views),
        _ready("pearson", lambda z, i: (z[:, 0], z[:, 1])),
        _ready("cvar", lambda z, i: (z[:, 0], 0.5)),
        _ready("auc_margin", _scored),
        _ready("mine", lambda z, i: (z[:, 0], z[:, 1])),
        _ready("load_balance", lambda z, i: (jax.nn.softmax(z),)),
        *(
            _ready(name, _scored, True)
            for name in ("average_precision", "partial_auc", "two_way_partial_auc")
        ),
        _ready("two_tower_contrastive", _views, True),
        _ready("global_contrastive", _views, True),
        _ready("attention_pool", _views, True),
        _ready("softmax_pool", lambda z, i: (z,), True),
        _ready(
            "listwise_cross_entropy",
            lambda z, i: (z[:, 0], z[:, 1:]),
            True,
            num_items=99,
        ),
        _ready(
            "ndcg",
            lambda z, i: (z[:, 0], z[:, 1:], 1.0 + i % 2),
            True,
            num_items=99,
            num_queries=99,
        ),
    ]
)

NETWORKS = {
    "linen, 4 convolutions, batch 64": functools.partial(convolutional, 64),
    "linen, 4 convolutions, batch 2": functools.partial(convolutional, 2),
    **{
        f"linen, dense, depth {n}": functools.partial(perceptron, n)
        for n in (1, 6, 10, 50, 100)
    },
    "The estimator, dense, depth 6": functools.partial(perceptron, 6, estimator=True),
    **{
        f"{name}, dense, depth {n}": functools.partial(build, n)
        for name, build in (("NNX", nnx_perceptron), ("Equinox", equinox_perceptron))
        for n in (6, 60)
    },
    **{f"A {n:,} x {n:,} statistic": functools.partial(gram, n) for n in (256, 2048)},
}
