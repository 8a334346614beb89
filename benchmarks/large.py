"""The steps of the accelerator benchmark, in pairs as in `steps`.

Each takes ``small``, which shrinks it for a CPU.
"""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax

import compjax
from benchmarks.steps import KEY, steps


class ResNet(nn.Module):
    """The bottleneck network of He et al. (2016), with the stride in its 3x3 layers."""

    blocks: tuple[int, ...]
    width: int
    dtype: jnp.dtype

    @nn.compact
    def __call__(self, x):
        def layer(x, features, size, stride=1):
            conv = nn.Conv(
                features, (size, size), stride, use_bias=False, dtype=x.dtype
            )
            return nn.BatchNorm(False, dtype=x.dtype)(conv(x))

        x = nn.relu(layer(x.astype(self.dtype), self.width, 7, 2))
        x = nn.max_pool(x, (3, 3), (2, 2), "SAME")
        for stage, blocks in enumerate(self.blocks):
            for block in range(blocks):
                width, stride = self.width << stage, 2 if stage and not block else 1
                y = nn.relu(layer(nn.relu(layer(x, width, 1)), width, 3, stride))
                shortcut = x if block else layer(x, 4 * width, 1, stride)
                x = nn.relu(shortcut + layer(y, 4 * width, 1))
        return nn.Dense(1000)(x.mean((1, 2)))


def resnet(batch_size, small):
    """ResNet-50 on 224 pixels in bfloat16."""
    model, side = ResNet((3, 4, 6, 3), 64, jnp.bfloat16), 224
    if small:
        model, side = ResNet((1, 1), 8, jnp.float32), 32
    images = jax.random.normal(KEY, (batch_size, side, side, 3), model.dtype)
    labels = jax.random.randint(KEY, (batch_size,), 0, 1000)
    variables = initial(model, images)

    def loss(model, params, batch):
        (images, labels), stats = batch
        variables = {"params": params, "batch_stats": stats}
        logits, new = model.apply(variables, images, mutable="batch_stats")
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, labels)
        return losses.mean(), new["batch_stats"]

    pair = (functools.partial(loss, m) for m in (model, compjax.linen.convert(model)))
    return steps(*pair, variables["params"], (images, labels), variables["batch_stats"])


def initial(model, x):
    """Random kernels, unit scales and variances, and zeros, with no pass of `init`."""

    def draw(path, leaf):
        if path[-1].key != "kernel":
            return jnp.full(leaf.shape, path[-1].key in ("scale", "var"), leaf.dtype)
        return _normal(leaf.shape, leaf.size // leaf.shape[-1])

    return jax.tree.map_with_path(draw, jax.eval_shape(model.init, KEY, x))


def _normal(shape, fan_in):
    values = np.random.default_rng(shape).standard_normal(shape, np.float32)
    return jnp.asarray(values / fan_in**0.5)


def experts(small):
    """12 scanned blocks of 8 experts. Each token goes to one, if that has room."""
    tokens, width, dtype = (256, 32, jnp.float32) if small else (16384, 512, "bfloat16")
    shapes = (width, 8), (8, width, 4 * width), (8, 4 * width, width)
    params = [_normal((12, *shape), shape[-2]) for shape in shapes]

    @jax.checkpoint
    def block(x, weights):
        router, up, down = optax.tree.cast(weights, dtype)
        h = jax.nn.standardize(x)
        gates = jax.nn.softmax((h @ router).astype(jnp.float32))
        choice = gates.argmax(1)
        slot = jnp.cumsum(jax.nn.one_hot(choice, 8, dtype=int), 0) - 1
        places = choice, slot[jnp.arange(tokens), choice]
        inputs = jnp.zeros((8, tokens // 4, width), dtype).at[places].set(h)
        outputs = (jax.nn.gelu(inputs @ up) @ down).at[places].get(fill_value=0)
        x += outputs * gates.max(1, keepdims=True).astype(dtype)
        return x, compjax.losses.load_balance(gates)

    def loss(params, batch):
        y, balance = jax.lax.scan(block, batch[0], params)
        return jnp.mean(jnp.square(y.astype(jnp.float32))) + balance.sum() / 100, ()

    return steps(loss, loss, params, jax.random.normal(KEY, (tokens, width), dtype))


def dense(small):
    """8 normalised layers of width 4,096 at batch 256: mostly weights."""
    rows, width = (16, 256) if small else (256, 4096)

    def loss(params, batch):
        x = batch[0]
        for weights in params:
            x = jax.nn.relu(compjax.standardize(x @ weights, 0))
        return jnp.mean((x - 1) ** 2), ()

    params = [_normal((width, width), width + k) for k in range(8)]
    return steps(loss, loss, params, jax.random.normal(KEY, (rows, width)))


def seeds(small):
    """100 steps in a scan, for each of 1,024 portfolios of 20 assets at batch 8."""
    lanes = 64 if small else 1024

    def loss(weights, batch):
        return -compjax.losses.sharpe(batch[0] @ jax.nn.softmax(weights)), ()

    returns = 0.1 + jax.random.normal(KEY, (lanes, 100, 8, 20))
    *pair, _ = steps(loss, loss, jnp.zeros(20), returns[0, 0])

    def many(step, carry):
        def run(carry, batches):
            return jax.lax.scan(lambda *args: (step(*args), None), carry, batches)[0]

        return jax.vmap(run), jax.vmap(lambda: carry, axis_size=lanes)()

    return *(many(*side) for side in pair), returns


CASES = {
    **{f"ResNet-50, batch {n}": functools.partial(resnet, n) for n in (2, 32, 256)},
    "Scanned mixture of experts": experts,
    "Dense, width 4,096": dense,
    "1,024 seeds in a scan": seeds,
}
