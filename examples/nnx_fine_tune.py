"""Fine-tunes a BatchNorm-trained NNX model at batch 2, with gradient accumulation.

Accumulation alone does not help BatchNorm, which still normalises over two rows.

python nnx_fine_tune.py
"""

import numpy as np
import optax
from flax import nnx
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import compjax


def classifier():
    rngs, layers = nnx.Rngs(0), []
    for _ in range(2):
        layers += [
            nnx.Linear(64, 64, rngs=rngs),
            nnx.BatchNorm(64, rngs=rngs),
            nnx.relu,
        ]
    return nnx.Sequential(
        *layers, nnx.Dropout(0.1, rngs=rngs), nnx.Linear(64, 10, rngs=rngs)
    )


def loss(model, batch):
    x, y = batch
    return optax.softmax_cross_entropy_with_integer_labels(model(x), y).mean()


def predict(model, x):
    model.eval()
    return model(x)


def train(model, x, y, batch_size, steps, accumulate, full_norm=False):
    model, grad_fn = nnx.clone(model), None
    if full_norm:
        model = compjax.nnx.convert(compjax.nnx.adopt(predict, model, [x]))
        grad_fn = compjax.nnx.CompositionalGrad(loss, model, (x, y))
    adam = optax.adam(optax.cosine_decay_schedule(1e-2, steps // accumulate))
    optimizer = nnx.Optimizer(model, optax.MultiSteps(adam, accumulate), wrt=nnx.Param)

    @nnx.scan(in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)
    def run(carry, batch):
        model, optimizer, grad_fn = carry
        _, grads = (grad_fn or nnx.value_and_grad(loss))(model, batch)
        optimizer.update(model, grads)
        return carry

    rows = np.random.default_rng(0).integers(len(x), size=(steps, batch_size))
    run((model, optimizer, grad_fn), (x[rows], y[rows]))
    return model


def main():
    images, labels = load_digits(return_X_y=True)
    x, test_x, y, test_y = train_test_split(
        np.float32(images) / 16, labels, random_state=0
    )
    pretrained = train(classifier(), x, y, 64, 500, accumulate=1)

    def mirror(x):  # The new task.
        return x.reshape(-1, 8, 8)[..., ::-1].reshape(-1, 64)

    models = {
        "Not fine-tuned": pretrained,
        "BatchNorm": train(pretrained, mirror(x), y, 2, 4000, accumulate=16),
        "FullNorm": train(
            pretrained, mirror(x), y, 2, 4000, accumulate=16, full_norm=True
        ),
    }
    accuracies = {}
    for name, model in models.items():
        served = classifier()  # Plain BatchNorm.
        nnx.update(served, nnx.state(model))
        accuracies[name] = (predict(served, mirror(test_x)).argmax(-1) == test_y).mean()
        print(f"{name:>14}: {accuracies[name]:.1%} on mirrored digits")
    return accuracies


if __name__ == "__main__":
    main()
