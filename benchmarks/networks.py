"""The networks and normalisation layers of the Full Normalization benchmark."""

import functools
import os

import flax.linen as nn
import jax.numpy as jnp


class BatchRenorm(nn.Module):
    """Keras's Batch Renormalization as a linen layer.

    Its corrections have no warm-up: they apply from the first step, within the final
    limits of Ioffe (2017).
    """

    train: bool
    momentum: float

    @nn.compact
    def __call__(self, x):
        layer = _keras_layer(x.ndim, x.shape[-1], self.momentum)

        def initial(variables):
            return lambda *_: [jnp.asarray(v.value) for v in variables]

        weights = self.param("weights", initial(layer.trainable_variables))
        averages = self.variable(
            "batch_stats", "averages", initial(layer.non_trainable_variables)
        )
        y, updated = layer.stateless_call(
            weights, averages.value, x, training=self.train
        )
        if self.train:
            averages.value = updated
        return y


@functools.cache
def _keras_layer(ndim, features, momentum):
    os.environ["KERAS_BACKEND"] = "jax"
    import jax
    import keras

    layer = keras.layers.BatchNormalization(
        momentum=momentum,
        epsilon=1e-5,
        renorm=True,
        renorm_clipping={"rmin": 1 / 3, "rmax": 3.0, "dmax": 5.0},
        renorm_momentum=momentum,
    )
    with jax.ensure_compile_time_eval():
        layer.build((None,) * (ndim - 1) + (features,))
    return layer


def patches(x, size, stride):
    """Each window of a convolution, flattened.

    On a CPU, a matrix product over these is faster than XLA's convolution for small
    images, and much faster inside `scan`.
    """
    if size == stride:
        n, height, width, channels = x.shape
        x = x.reshape(n, height // size, size, width // size, size * channels)
        return x.swapaxes(2, 3).reshape(n, height // size, width // size, -1)
    side = x.shape[1]
    x = jnp.pad(x, [(0, 0), (size // 2,) * 2, (size // 2,) * 2, (0, 0)])
    shifts = [slice(i, i + side, stride) for i in range(size)]
    return jnp.concatenate([x[:, i, j] for i in shifts for j in shifts], -1)


class Network(nn.Module):
    """``norm`` is "batch", "group" or "renorm"."""

    norm: str
    width: int
    momentum: float = 0.99

    def normalize(self, x, train):
        if self.norm == "group":
            return nn.GroupNorm(4, epsilon=1e-5)(x)
        if self.norm == "renorm":
            return BatchRenorm(train, self.momentum)(x)
        return nn.BatchNorm(not train, momentum=self.momentum)(x)

    def conv(self, x, train, features, size=3, stride=1):
        x = nn.Dense(features, use_bias=False)(patches(x, size, stride))
        return self.normalize(x, train)


class ResNet(Network):
    """14 layers: a strided stem, three stages of two residual blocks, and a head."""

    @nn.compact
    def __call__(self, x, train):
        x = nn.relu(self.conv(x, train, self.width, size=4, stride=4))
        for block in range(6):
            features = self.width << block // 2
            stride = features // x.shape[-1]
            y = nn.relu(self.conv(x, train, features, stride=stride))
            y = self.conv(y, train, features)
            x = x[:, ::stride, ::stride]
            x = nn.relu(y + jnp.pad(x, [(0, 0)] * 3 + [(0, features - x.shape[-1])]))
        return nn.Dense(10)(x.mean((1, 2)))


class CNN(Network):
    """4 layers: three strided convolutions and a head."""

    @nn.compact
    def __call__(self, x, train):
        for layer in range(3):
            x = nn.relu(self.conv(x, train, self.width << layer, stride=2))
        return nn.Dense(10)(x.reshape(len(x), -1))


class MLP(Network):
    """12 layers, with no shortcuts."""

    @nn.compact
    def __call__(self, x, train):
        x = x.reshape(len(x), -1)
        for _ in range(11):
            x = nn.relu(self.normalize(nn.Dense(self.width, use_bias=False)(x), train))
        return nn.Dense(10)(x)
