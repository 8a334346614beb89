"""Short training runs whose state is kept as a fixture of each format.

They use only names that every release has, and must not change: the fixtures depend
on them. Each returns the first state and ``step(state, batch) -> (state, grads)``.

python -m tests.checkpoints.runs FOLDER
"""

import functools
import pickle
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
from jax.flatten_util import ravel_pytree

import compjax

STEPS = 80
_rng = np.random.default_rng(0)
_ROWS = np.float32(1 + _rng.normal(size=(STEPS + 1, 4, 3)))
_IDS = _rng.integers(6, size=(STEPS + 1, 4), dtype=np.int32)
_W = np.float32(np.eye(3) + _rng.normal(size=(3, 3)) / 3)
BATCHES = list(zip(_ROWS, _IDS, strict=True))


def every_marker(w, batch):
    x, ids = batch
    h = compjax.standardize(x @ w, 0, name="input")
    h = jnp.tanh(h) + compjax.mean(h**3, 0) * compjax.mean(jnp.cos(h), 0)
    h -= compjax.logmeanexp(h, 0, where=x > 0.5, name="tail")
    h *= compjax.moments(h, where=x > 0, epsilon=0.1)[1]
    h += h @ compjax.track(h.T @ h / len(h), len(h)) / 9
    h *= compjax.mean(jnp.tanh(h), 0, rate=0.5)
    h += jax.vmap(compjax.mean, 1)(jnp.sin(h))

    def layer(h, scale):
        spread = compjax.moments(h, 1, index=ids, size=6)[1]
        return compjax.standardize(jnp.tanh(scale * h), 0) + spread[:, None] / 9, None

    h = jax.lax.scan(layer, h, jnp.array([1.0, 0.5]))[0]
    rows = compjax.logmeanexp(h, 1, index=ids - 1, size=6, name="rows")
    return compjax.mean((h - x) ** 2) + jnp.mean(rows**2), h.mean()


def ready_losses(w, batch):
    x, ids = batch
    a, b = jnp.tanh(x @ w), jnp.tanh(x**2 @ w)
    loss = compjax.losses.barlow_twins(a, b, where=ids > 0)
    return loss + compjax.losses.vicreg(a, b) + compjax.losses.sharpe(a[:, 0]), None


def chained(loss, params, **options):
    head = compjax.compositional_grad(loss, BATCHES[0], has_aux=True, **options)
    tx = optax.chain(head, optax.adam(1e-3))

    def step(state, batch):
        params, old = state["params"], state["optimiser"]
        updates, new = tx.update(None, old, params, batch=batch)
        grads, _ = head.update(None, old[0], params, batch=batch)
        return {"params": optax.apply_updates(params, updates), "optimiser": new}, grads

    return {"params": params, "optimiser": tx.init(params)}, step


def linen():
    import flax.linen as nn
    from flax.training import train_state

    class State(train_state.TrainState):
        averages: dict
        tracking: compjax.CompositionalState

    layers = [nn.Dense(3), nn.BatchNorm(False), nn.tanh, nn.BatchNorm(False)]
    model = compjax.linen.convert(nn.Sequential(layers))
    variables = model.init(jax.random.key(0), _ROWS[0])

    def loss(params, batch):
        x, averages = batch
        variables = {"params": params, "batch_stats": averages}
        y, new = model.apply(variables, x, mutable="batch_stats")
        return jnp.mean((y - x) ** 2), new["batch_stats"]

    estimator = compjax.gradient_estimator(loss, has_aux=True)

    def step(state, batch):
        (_, averages), grads, tracking = estimator.value_and_grad(
            state.params, (batch[0], state.averages), state.tracking
        )
        new = state.apply_gradients(grads=grads, averages=averages, tracking=tracking)
        return new, grads

    params, averages = variables["params"], variables["batch_stats"]
    tracking = estimator.init(params, (_ROWS[0], averages))
    fields = {"params": params, "averages": averages, "tracking": tracking}
    return State.create(apply_fn=None, tx=optax.adam(1e-3), **fields), step


def nnx():
    from flax import nnx

    rngs = nnx.Rngs(0)
    norms = [nnx.BatchNorm(3, rngs=rngs) for _ in range(2)]
    layers = nnx.Linear(3, 3, rngs=rngs), norms[0], nnx.tanh, norms[1]
    model = compjax.nnx.convert(nnx.Sequential(*layers))
    grad_fn = compjax.nnx.CompositionalGrad(
        lambda model, x: jnp.mean((model(x) - x) ** 2), model, _ROWS[0]
    )
    optimiser = nnx.Optimizer(model, optax.adam(1e-3), wrt=nnx.Param)
    graph, start = nnx.split((model, grad_fn, optimiser))

    def step(state, batch):
        model, grad_fn, optimiser = modules = nnx.merge(graph, state, copy=True)
        _, grads = grad_fn(model, batch[0])
        optimiser.update(model, grads)
        return nnx.state(modules), grads

    return start, step


def equinox():
    import equinox as eqx

    @eqx.nn.make_with_state
    def build():
        norms = [eqx.nn.BatchNorm(3, "rows", mode=mode) for mode in ("batch", "ema")]
        linear = eqx.nn.Linear(3, 3, key=jax.random.key(0))
        return eqx.nn.Sequential([linear, norms[0], eqx.nn.Lambda(jnp.tanh), norms[1]])

    model, averages = build()
    params, static = eqx.partition(compjax.equinox.convert(model), eqx.is_inexact_array)
    leaves, structure = jax.tree.flatten(params)

    def loss(leaves, batch):
        model = eqx.combine(structure.unflatten(leaves), static)
        y, new = jax.vmap(model, (0, None), (0, None), "rows")(batch[0], averages)
        return jnp.mean((y - batch[0]) ** 2), jax.tree.leaves(new)

    return chained(loss, leaves)


RUNS = {
    "default_rate": functools.partial(chained, every_marker, _W),
    "fixed_rate": functools.partial(chained, every_marker, _W, rate=0.1),
    "ready_losses": functools.partial(chained, ready_losses, _W, rate=0.1),
    "linen": linen,
    "nnx": nnx,
    "equinox": equinox,
}


def trained(name):
    """A run's last state, and the gradient on one more batch."""
    state, step = RUNS[name]()
    step = jax.jit(step)
    for batch in BATCHES[:-1]:
        state, _ = step(state, batch)
    return state, step(state, BATCHES[-1])[1]


def save(name, state, folder):
    """Saves a run's state through Orbax, msgpack and pickle."""
    from flax import serialization

    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(folder.absolute() / "orbax", state)
    if name == "nnx":
        from flax import nnx

        packed = serialization.to_bytes(nnx.to_pure_dict(state))
    else:
        packed = serialization.to_bytes(state)
    (folder / "state.msgpack").write_bytes(packed)
    if name == "linen":  # A TrainState holds functions, which pickle refuses.
        fields = "step", "params", "opt_state", "averages", "tracking"
        state = {field: getattr(state, field) for field in fields}
    (folder / "state.pickle").write_bytes(pickle.dumps(state))


if __name__ == "__main__":
    for name in RUNS:
        state, grads = trained(name)
        save(name, state, folder := Path(sys.argv[1], name))
        np.savez(folder / "expected.npz", next_gradient=ravel_pytree(grads)[0])
