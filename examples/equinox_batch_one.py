"""Trains an Equinox BatchNorm model on one digit at a time.

python -m examples.equinox_batch_one
"""

import equinox as eqx
import jax
import optax

import compjax
from benchmarks.datasets import digits, shuffled

STEPS = 10_000


def classifier(key):
    first, second = jax.random.split(key)
    return eqx.nn.Sequential(
        [
            eqx.nn.Linear(64, 32, key=first),
            eqx.nn.BatchNorm(32, axis_name="batch", mode="batch"),
            eqx.nn.Lambda(jax.nn.relu),
            eqx.nn.Linear(32, 10, key=second),
        ]
    )


def apply(model, x, stats):
    return jax.vmap(model, (0, None), (0, None), axis_name="batch")(x, stats)


def main():
    (x, y), (test_x, test_y) = digits()
    model, stats = eqx.nn.make_with_state(classifier)(jax.random.key(0))
    params, static = eqx.partition(compjax.equinox.convert(model), eqx.is_inexact_array)

    def loss(params, batch):
        x, y, stats = batch
        logits, stats = apply(eqx.combine(params, static), x, stats)
        return optax.softmax_cross_entropy_with_integer_labels(logits, y).mean(), stats

    tx = optax.chain(
        compjax.compositional_grad(loss, (x[:1], y[:1], stats), has_aux=True),
        optax.adam(optax.cosine_decay_schedule(3e-3, STEPS)),
    )

    @jax.jit
    def step(params, stats, state, x, y):
        updates, state = tx.update(None, state, params, batch=(x, y, stats))
        return eqx.apply_updates(params, updates), compjax.find_state(state).aux, state

    state = tx.init(params)
    for rows in shuffled(len(x), 1, STEPS, seed=0):
        params, stats, state = step(params, stats, state, x[rows], y[rows])

    logits, _ = apply(eqx.nn.inference_mode(eqx.combine(params, static)), test_x, stats)
    accuracy = (logits.argmax(-1) == test_y).mean()
    print(f"Test accuracy: {accuracy:.1%}")
    return accuracy


if __name__ == "__main__":
    main()
