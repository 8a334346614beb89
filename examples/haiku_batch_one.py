"""Trains an unedited Haiku BatchNorm model on one digit at a time.

python haiku_batch_one.py
"""

import pickle
import tempfile

import haiku as hk
import jax
import numpy as np
import optax
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import compjax

STEPS = 10_000


@hk.without_apply_rng
@hk.transform_with_state
def network(x, train):
    for _ in range(3):
        x = jax.nn.relu(hk.BatchNorm(True, True, 0.99)(hk.Linear(32)(x), train))
    return hk.Linear(10)(x)


def loss(params, batch):
    x, y, averages = batch
    logits, averages = network.apply(params, averages, x, True)
    return optax.softmax_cross_entropy_with_integer_labels(logits, y).mean(), averages


def main():
    images, labels = load_digits(return_X_y=True)
    x, test_x, y, test_y = train_test_split(
        np.float32(images) / 16, labels, random_state=0
    )
    params, averages = network.init(jax.random.key(0), x[:1], True)

    marked = compjax.mark(loss, in_axes=(0, 0, None))  # The averages have no rows.
    tx = optax.chain(
        compjax.compositional_grad(marked, (x[:1], y[:1], averages), has_aux=True),
        optax.adam(optax.cosine_decay_schedule(2e-3, STEPS)),
    )

    @jax.jit
    def step(params, averages, state, x, y):
        updates, state = tx.update(None, state, params, batch=(x, y, averages))
        params = optax.apply_updates(params, updates)
        return params, compjax.find_state(state).aux, state

    state = tx.init(params)
    for rows in np.random.default_rng(0).integers(len(x), size=(STEPS, 1)):
        params, averages, state = step(params, averages, state, x[rows], y[rows])
    print(compjax.summary(state))

    # Saving and serving are Haiku's own.
    with tempfile.TemporaryFile() as file:
        pickle.dump((params, averages), file)
        file.seek(0)
        params, averages = pickle.load(file)
    accuracy = (
        network.apply(params, averages, test_x, False)[0].argmax(1) == test_y
    ).mean()
    print(f"Test accuracy: {accuracy:.1%}")

    first = x @ params["linear"]["w"] + params["linear"]["b"]
    running = (averages[f"batch_norm/~/{k}_ema"]["average"] for k in ("mean", "var"))
    return accuracy, first, *running


if __name__ == "__main__":
    main()
