"""Trains a linen BatchNorm model on one digit at a time.

python -m examples.linen_batch_one
"""

import flax.linen as nn
import jax
import optax

import compjax
from benchmarks.datasets import digits, shuffled

STEPS = 10_000


class Classifier(nn.Module):
    @nn.compact
    def __call__(self, x, train):
        for _ in range(3):
            x = nn.relu(nn.BatchNorm(use_running_average=not train)(nn.Dense(32)(x)))
        return nn.Dense(10)(x)


def main():
    (x, y), (test_x, test_y) = digits()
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
    for rows in shuffled(len(x), 1, STEPS, seed=0):
        params, stats, state = step(params, stats, state, x[rows], y[rows])
    print(compjax.summary(state))

    # The result is an ordinary checkpoint of the original model.
    logits = model.apply({"params": params, "batch_stats": stats}, test_x, train=False)
    accuracy = (logits.argmax(-1) == test_y).mean()
    print(f"Test accuracy: {accuracy:.1%}")
    return accuracy


if __name__ == "__main__":
    main()
