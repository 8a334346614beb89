"""Steps from which random programs are built. Each keeps the shape ``(rows, 4)``."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import compjax
from tests.helpers import normal

M = jnp.eye(4) + normal(0, 4, 4) / 3


@jax.custom_vjp
def reversed_gradient(z):
    return z


reversed_gradient.defvjp(lambda z: (z, None), lambda _, g: (-g,))


sealed_mean = jax.custom_jvp(lambda z: z.mean(0))
sealed_mean.defjvps(lambda tangent, *_: tangent.mean(0))


def recurrent(z):
    return lax.scan(lambda h, x: (h := jnp.tanh(h + x), h), 0 * z[:, 0], z.T)[1].T


def newton(z):
    def step(carry):
        return carry[0] + 1, (carry[1] + lax.stop_gradient(1 + z**2) / carry[1]) / 2

    return z / lax.while_loop(lambda c: c[0] < 3, step, (0, jnp.ones_like(z)))[1]


def two_views(z):
    both = jnp.tanh(jnp.concatenate([z, -z / 2]) @ M)
    return both[: len(z)] + jnp.split(both, 2)[1] ** 2


def named(fn):
    return jax.vmap(fn, axis_name="rows")


def label(z):
    return (z[:, 0] > z[:, 1]).astype(int)


ROW_WISE = {
    "dense": lambda z: jnp.tanh(z @ M),
    "einsum": lambda z: jnp.einsum("ni,nj,jk->nk", jnp.tanh(z), jnp.sin(z), M) / 2,
    "transposed": lambda z: jnp.sin(M @ z.T).T,
    "flattened": lambda z: jnp.sin(z.reshape(-1)).reshape(-1, 4),
    "tokens": lambda z: (z.reshape(-1, 2) @ M[:2, :2]).reshape(len(z), 4),
    "columns first": lambda z: jnp.sin(z.T.reshape(-1)).reshape(4, -1).T,
    "squeezed": lambda z: z * jnp.tanh(z[:, :1].squeeze())[..., None],
    "layer norm": lambda z: jax.nn.standardize(z, epsilon=0.1),
    "softmax": lambda z: jax.nn.log_softmax(z) + jax.nn.softmax(z),
    "sorted features": lambda z: jnp.cumsum(jnp.sort(z, 1), 1)[:, ::-1] / 2,
    "top features": lambda z: z - lax.top_k(z, 2)[0][:, 1:],
    "own entry": lambda z: z + z[jnp.arange(len(z)), label(z)][:, None],
    "own entry, in NumPy": lambda z: z.at[np.arange(len(z)), label(z)].mul(2),
    "take along": lambda z: z - jnp.take_along_axis(z, label(z)[:, None], 1) / 2,
    "embedding": lambda z: z + M[label(z)],
    "convolution": lambda z: lax.conv(z[:, None], M[None, :1, :3], (1,), "SAME")[:, 0],
    "pooling": lambda z: lax.reduce_window(z, 0.0, lax.add, (1, 2), (1, 1), "SAME"),
    "padded": lambda z: jnp.pad(z[:, 1:], ((0, 0), (0, 1))) + z,
    "stacked": lambda z: jnp.stack([z, jnp.sin(z)]).mean(0),
    "repeated": lambda z: jnp.sin(jnp.repeat(z, 3, 0)).reshape(-1, 3, 4).mean(1),
    "tiled": lambda z: jnp.sin(jnp.tile(z, (2, 1))).reshape(2, -1, 4).mean(0),
    "two views": two_views,
    "solve": lambda z: jnp.linalg.solve(M, z.T).T,
    "fft": lambda z: jnp.fft.fft(z).real / 2 + z,
    "vmap": named(lambda row: jnp.sin(M @ row)),
    "vmap of cond": jax.vmap(lambda r: lax.cond(r[0] > 0, jnp.sin, jnp.tanh, r)),
    "vmap of grad": jax.vmap(jax.grad(lambda row: jnp.sin(row @ M).sum())),
    "map": lambda z: lax.map(lambda row: row / (1 + row.var()), z),
    "recurrent": recurrent,
    "while": newton,
    "custom jvp": jax.nn.leaky_relu,
    "relu": lambda z: z + jax.nn.relu(z),
    "custom vjp": reversed_gradient,
}

MEANS = {
    "centred": lambda z: z - z.mean(0),
    "by hand": lambda z: jnp.tanh(z - z.sum(0) / len(z)),
    "divided first": lambda z: z + (z / len(z)).sum(0) ** 2,
    "ones": lambda z: z + jnp.tanh(np.ones(len(z)) / len(z) @ z),
    "standardised": lambda z: jax.nn.standardize(z, 0, epsilon=0.1),
    "unbiased": lambda z: z / (0.3 + z.std(0, ddof=1)),
    "all axes": lambda z: (z - z.mean()) / jnp.sqrt(z.var() + 0.1),
    "tokens": lambda z: (z.reshape(-1, 2) - z.reshape(-1, 2).mean(0)).reshape(-1, 4),
    "masked": lambda z: z + (z * (z > 0)).sum(0) / jnp.maximum((z > 0).sum(0), 1),
    "weighted": lambda z: z * jnp.average(z, 0, jax.nn.sigmoid(z[:, 0])),
    "gram": lambda z: jnp.tanh(z @ (z.T @ z / len(z))),
    "einsum": lambda z: z + jnp.einsum("ni,ni->i", z, jnp.sin(z)) / len(z),
    "covariance": lambda z: z + jnp.tanh(z @ jnp.cov(z.T, bias=True)),
    "softmax": lambda z: z + (jax.nn.softmax(z, 0) * jnp.sin(z)).sum(0),
    "log softmax": lambda z: z + (jnp.exp(jax.nn.log_softmax(z, 0)) * z).sum(0),
    "logsumexp": lambda z: z - jax.nn.logsumexp(z, 0) + np.log(len(z)),
    "segments": lambda z: z + jax.ops.segment_sum(z, label(z), 2)[label(z)] / len(z),
    "pmean": named(lambda row: row - lax.pmean(jnp.sin(row), "rows")),
    "layers": lambda z: lax.scan(lambda h, m: (h @ m - h.mean(0), 0), z, M[None])[0],
    "cond": lambda z: lax.cond(z.var() > 0, lambda: z - z.mean(0) / 2, lambda: z),
    "complex": lambda z: z + jnp.abs(jnp.vdot(jnp.fft.fft(z), 1j + z)) / len(z),
    "class sizes": lambda z: (
        z + (z / jnp.bincount(label(z), length=2)[label(z), None]).sum(0)
    ),
    "mean in a track": lambda z: (
        z + compjax.track((z**2).mean(0) * z.mean(), len(z)) / 9
    ),
    "marker": lambda z: z - compjax.mean(jnp.sin(z), 0),
    "track": lambda z: jnp.tanh(z @ compjax.track(z.T @ z / len(z), len(z))),
}

MIXING = {
    "sort": lambda z: jnp.sort(z, 0),
    "cumsum": lambda z: jnp.cumsum(z, 0),
    "max": lambda z: z - z.max(0),
    "unnormalised softmax": lambda z: z + jnp.exp(z - z.max(0)).mean(0),
    "two maxima": lambda z: z + z[:, 0].max() - z[:, 1].max(),
    "two entries of a maximum": lambda z: z + jnp.diff(z.max(0))[0],
    "near the maximum": lambda z: z * (z - z.max() > -1),
    "first half": lambda z: z * (jnp.arange(len(z)) < jnp.array(len(z)) // 2)[:, None],
    "first few": lambda z: z * (jnp.arange(len(z)) < (z[:, 0] > 0).sum())[:, None],
    "power": lambda z: jnp.tanh(z) ** len(z),
    "steps": lambda z: lax.fori_loop(0, len(z), lambda _, z: 0.9 * z, z),
    "min": lambda z: z - z.min(),
    "argmax": lambda z: z + z.argmax(0),
    "any": lambda z: z + (z > 1).any(0),
    "product": lambda z: z + z.prod(0),
    "pairs": lambda z: jax.nn.softmax(z @ z.T) @ z,
    "flat pairs": lambda z: z + jnp.abs(jnp.kron(z[:, 0], z[:, 1])).mean(),
    "roll": lambda z: z * jnp.roll(z, 1, 0),
    "flip": lambda z: z * z[::-1],
    "first": lambda z: z - z[0] / 2,
    "shuffle": lambda z: z * z[jnp.argsort(z[:, 0])],
    "next": lambda z: z * z[(jnp.arange(len(z)) + 1) % len(z)],
    "scrambled": lambda z: z.reshape(4, -1).T,
    "scrambled in two": lambda z: jnp.sin(z.ravel()).reshape(4, -1).T,
    "position": lambda z: z * 0.9 ** jnp.arange(len(z))[:, None],
    "position, in NumPy": lambda z: z + np.linspace(0, 1, len(z))[:, None],
    "window": lambda z: lax.reduce_window(z, 0.0, lax.add, (2, 1), (1, 1), "SAME"),
    "convolution": lambda z: (
        lax.conv(z.T[:, None], M[None, :1, :3], (1,), "SAME")[:, 0].T
    ),
    "carry": lambda z: lax.scan(lambda h, row: (h + row, h), jnp.zeros(4), z)[1],
    "gathered": named(lambda row: row - lax.all_gather(row, "rows").max(0)),
    "custom": lambda z: z - sealed_mean(z),
}

CALLS = {"inline": lambda fn: fn, "jit": jax.jit, "checkpoint": jax.checkpoint}


def program(steps):
    """A loss of a 4 x 4 matrix and rows, from pairs of a step and a key of `CALLS`."""

    def loss(w, x):
        z = x @ w
        for step, call in steps:
            z = CALLS[call](step)(z)
        return jnp.mean(jnp.sin(z @ M))

    return loss
