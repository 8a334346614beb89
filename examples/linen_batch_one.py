"""Trains a linen BatchNorm model on one digit at a time.

python linen_batch_one.py
"""

import flax.linen as nn
import jax
import numpy as np
import optax
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import compjax

STEPS = 10_000


class Classifier(nn.Module):
    @nn.compact
    def __call__(self, x, train):
        for _ in range(3):
            x = nn.relu(nn.BatchNorm(use_running_average=not train)(nn.Dense(32)(x)))
        return nn.Dense(10)(x)


def main():
    images, labels = load_digits(return_X_y=True)
    x, test_x, y, test_y = train_test_split(
        np.float32(images) / 16, labels, random_state=0
    )
    model = Classifier()
    variables = model.init(jax.random.key(0), x[:1], train=False)
    params, stats = variables["params"], variables["batch_stats"]
    full_norm = compjax.linen.convert(model)

    def loss(params, batch):
        x, y, stats = batch
        variables = {"params": params, "batch_stats": stats}
        logits, new = full_norm.apply(variables, x, train=True, mutable="batch_stats")
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, y)
        return losses.mean(), new["batch_stats"]

    tx = optax.chain(
        compjax.compositional_grad(loss, (x[:1], y[:1], stats), has_aux=True),
        optax.adam(optax.cosine_decay_schedule(2e-3, STEPS)),
    )

    @jax.jit
    def step(params, stats, state, x, y):
        updates, state = tx.update(None, state, params, batch=(x, y, stats))
        return (
            optax.apply_updates(params, updates),
            compjax.find_state(state).aux,
            state,
        )

    state = tx.init(params)
    for rows in np.random.default_rng(0).integers(len(x), size=(STEPS, 1)):
        params, stats, state = step(params, stats, state, x[rows], y[rows])
    print(compjax.summary(state))

    # The result is an ordinary checkpoint of the original model.
    logits = model.apply({"params": params, "batch_stats": stats}, test_x, train=False)
    accuracy = (logits.argmax(-1) == test_y).mean()
    print(f"Test accuracy: {accuracy:.1%}")
    return accuracy


if __name__ == "__main__":
    main()
