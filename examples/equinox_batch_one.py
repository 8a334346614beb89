"""Trains an Equinox BatchNorm model on one digit at a time.

python equinox_batch_one.py
"""

import equinox as eqx
import jax
import numpy as np
import optax
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import compjax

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
    images, labels = load_digits(return_X_y=True)
    x, test_x, y, test_y = train_test_split(
        np.float32(images) / 16, labels, random_state=0
    )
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
    for rows in np.random.default_rng(0).integers(len(x), size=(STEPS, 1)):
        params, stats, state = step(params, stats, state, x[rows], y[rows])

    logits, _ = apply(eqx.nn.inference_mode(eqx.combine(params, static)), test_x, stats)
    accuracy = (logits.argmax(-1) == test_y).mean()
    print(f"Test accuracy: {accuracy:.1%}")
    return accuracy


if __name__ == "__main__":
    main()
