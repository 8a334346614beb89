"""Losses around functions that other people wrote, for the table in docs/mark.md.

Each takes a 3 x 3 matrix and a batch of features and labels, and has no marker.
"""

import functools

import jax
import jax.numpy as jnp
import jax.scipy.stats
import numpy as np
import optax
import pytest

from tests.helpers import normal

ROWS = 512
W = jnp.eye(3) + normal(0, 3, 3) / 3
_X = np.asarray(normal(1, ROWS, 3)) * [1.0, 0.7, 1.3] + [0.5, 0.0, -0.3]
DATA = jnp.float32(_X), jnp.argmax(_X + np.asarray(normal(2, ROWS, 3)), 1)
KEY = jax.random.key(0)
RIGHT, REFUSED = {}, {}


def case(name, refusal=None):
    """Registers ``head(z, labels)`` as a loss on ``z = x @ w``."""

    def register(head):
        def loss(w, batch):
            return head(batch[0] @ w, batch[1])

        if refusal:
            REFUSED[name] = loss, refusal
        else:
            RIGHT[name] = loss
        return head

    return register


def module(name):
    return pytest.importorskip(name)


def fit(z, labels):
    return optax.softmax_cross_entropy_with_integer_labels(z, labels).mean()


def hot(labels):
    return jax.nn.one_hot(labels, 3)


case("jax.numpy.std")(lambda z, y: (z.mean(0) / jnp.std(z, 0)).sum())
case("jax.numpy.var")(lambda z, y: jnp.log(jnp.var(z, 0, ddof=1)).sum())
case("jax.numpy.cov")(lambda z, y: jnp.linalg.slogdet(jnp.cov(z.T))[1])
case("jax.numpy.corrcoef")(lambda z, y: (jnp.corrcoef(z.T) ** 2).sum())
case("jax.numpy.average")(
    lambda z, y: jnp.average(z[:, 0], weights=jnp.tanh(z[:, 1]) + 2) ** 2
)
case("jax.numpy.nanstd")(
    lambda z, y: jnp.nanstd(z + jnp.where(hot(y), jnp.nan, 0), 0).sum()
)
case("jax.numpy.linalg.norm")(
    lambda z, y: jnp.linalg.norm(z[:, 0]) / jnp.linalg.norm(z[:, 1])
)
case("jax.numpy.bincount")(
    lambda z, y: (jnp.bincount(y, z[:, 0], length=3) ** 2).sum() / len(z) ** 2
)
case("jax.nn.standardize")(lambda z, y: fit(jax.nn.standardize(z, 0), y))
case("jax.nn.softmax")(lambda z, y: jax.nn.softmax(z[:, 0] / 2) @ z[:, 1])
case("jax.nn.logmeanexp")(lambda z, y: jax.nn.logmeanexp(z / 2, 0).sum())
case("jax.scipy.special.logsumexp")(
    lambda z, y: jax.scipy.special.logsumexp(z / 2, 0, where=hot(y) > 0).sum()
)
case("jax.scipy.stats.sem")(lambda z, y: jax.scipy.stats.sem(z).sum() * len(z) ** 0.5)
case("optax.losses.dice_loss")(
    lambda z, y: optax.losses.dice_loss(z[None], hot(y)[None])[0]
)
case("optax.losses.cosine_similarity")(
    lambda z, y: optax.losses.cosine_similarity(z, hot(y), axis=0).sum()
)

case("jax.numpy.median", "sort")(lambda z, y: jnp.median(z[:, 0]))
case("jax.numpy.ptp", "mixes rows")(lambda z, y: jnp.ptp(z[:, 0]))
case("jax.scipy.stats.rankdata", "mixes rows")(
    lambda z, y: jnp.mean(jax.scipy.stats.rankdata(z[:, 0]) * z[:, 1])
)
case("optax.losses.ntxent", "pairs rows")(optax.losses.ntxent)


def _linen(z, **options):
    layer = module("flax.linen").BatchNorm(False)
    variables = layer.init(KEY, z)
    return layer.apply(variables, z, mutable="batch_stats", **options)[0]


case("flax.linen.BatchNorm")(lambda z, y: fit(_linen(z), y))
case("flax.linen.BatchNorm, masked")(
    lambda z, y: fit(_linen(z, mask=y[:, None] > 0), y)
)


@case("flax.nnx.BatchNorm")
def _nnx(z, y):
    nnx = module("flax.nnx")
    return fit(nnx.BatchNorm(3, rngs=nnx.Rngs(0))(z), y)


@case("haiku.BatchNorm")
def _haiku(z, y):
    hk = module("haiku")
    layer = hk.transform_with_state(lambda z: hk.BatchNorm(True, True, 0.9)(z, True))
    return fit(layer.apply(*layer.init(KEY, z), None, z)[0], y)


@case("equinox.nn.BatchNorm")
def _equinox(z, y):
    nn = module("equinox").nn
    layer, state = nn.make_with_state(nn.BatchNorm)(3, "rows", mode="batch")
    return fit(jax.vmap(layer, (0, None), (0, None), axis_name="rows")(z, state)[0], y)


@functools.cache
def _keras_layer():
    with jax.ensure_compile_time_eval():
        layer = module("keras").layers.BatchNormalization()
        layer.build((None, 3))
    return layer


@case("keras.layers.BatchNormalization")
def _keras(z, y):
    layer = _keras_layer()
    variables = layer.trainable_variables, layer.non_trainable_variables
    return fit(layer.stateless_call(*variables, z, training=True)[0], y)


case("keras.losses.dice")(
    lambda z, y: module("keras").losses.dice(hot(y), jax.nn.softmax(z))
)
case("keras.losses.tversky")(
    lambda z, y: module("keras").losses.tversky(hot(y), jax.nn.softmax(z), 0.3, 0.7)
)
