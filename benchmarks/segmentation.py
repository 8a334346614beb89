"""A small U-Net at batch 1, with FullNorm and `dice` together.

python -m benchmarks.segmentation
"""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax

import compjax
from benchmarks import datasets, networks
from benchmarks.training import SEEDS, cell, climb, recorded, trainer

SIDE, CLASSES, SCENES, EPOCHS = 24, 11, 2000, 8
JOBS = [("FullNorm", 1), ("BatchNorm", 1), ("GroupNorm", 1), ("Renorm", 1)]
NORMS = {"GroupNorm": "group", "Renorm": "renorm"}


@functools.cache
def scenes(split, count):
    """One or two half-size Fashion-MNIST items on noise, and each pixel's class."""
    items, classes = datasets.fashion_mnist(split)
    items, rng = items.reshape(-1, 14, 2, 14, 2).mean((2, 4)), np.random.default_rng(0)
    images = rng.normal(0, 0.05, (count, SIDE, SIDE)).astype(np.float32)
    labels = np.zeros(images.shape, np.int32)
    for image, label in zip(images, labels, strict=True):
        for item in rng.integers(len(items), size=rng.integers(1, 3)):
            row, column = rng.integers(SIDE - 13, size=2)
            place, shown = (
                np.s_[row : row + 14, column : column + 14],
                items[item] > 0.1,
            )
            image[place][shown], label[place][shown] = (
                items[item][shown],
                classes[item] + 1,
            )
    return images[..., None], labels


class UNet(networks.Network):
    """Two levels down and up, with 6 normalised layers."""

    @nn.compact
    def __call__(self, x, train):
        def layer(x, features, size=3, stride=1):
            return nn.relu(self.conv(x, train, features * self.width, size, stride))

        def up(x, skip):
            return jnp.concatenate([x.repeat(2, 1).repeat(2, 2), skip], -1)

        fine = layer(x, 1)
        middle = layer(fine, 2, stride=2)
        coarse = layer(layer(middle, 4, stride=2), 4)
        middle = layer(up(coarse, middle), 2, size=1)
        return nn.Dense(CLASSES)(layer(up(middle, fine), 2, size=1))


@functools.cache
def compiled(method, size):
    model = UNet(NORMS.get(method, "batch"), 8, momentum=1 - size / 200)
    trained = compjax.linen.convert(model) if method == "FullNorm" else model

    def loss(variables, images, labels):
        logits, new = trained.apply(variables, images, True, mutable="batch_stats")
        targets = jax.nn.one_hot(labels, CLASSES)
        entropy = optax.softmax_cross_entropy(logits, targets).mean()
        items = jax.nn.softmax(logits)[..., 1:], targets[..., 1:]
        dice = compjax.losses.dice(*items, class_axis=-1)
        return entropy + dice, new.get("batch_stats", {})

    @jax.jit
    def score(variables, images, labels):
        """The items' mean Dice coefficient, over all the pixels of a set."""
        found = model.apply(variables, images, False).argmax(-1)
        found, true = (
            x.reshape(-1, 1) == jnp.arange(1, CLASSES) for x in (found, labels)
        )
        return 200 * jnp.mean((found & true).sum(0) / (found.sum(0) + true.sum(0)))

    init = jax.jit(lambda seed, x: model.init(jax.random.key(seed), x, False))
    return init, trainer(loss, tracked=method == "FullNorm"), score


@recorded
def run(method, size, epochs, learning_rate, seed):
    """The scores on 1,000 scenes to validate and 1,000 to test."""
    (init, train, score), data = compiled(method, size), scenes("train", SCENES)
    rows = datasets.shuffled(SCENES, size, epochs * SCENES // size, seed)
    variables = train(init(seed, data[0][:1]), data, rows, learning_rate)
    halves = zip(*(np.split(x, 2) for x in scenes("t10k", 2000)), strict=True)
    return [float(score(variables, *half)) for half in halves]


def main():
    print("| Layer | Batch | Epochs | Dice | Learning rate |")
    jobs = [(*job, EPOCHS) for job in JOBS] + [
        ("BatchNorm", 32, EPOCHS * n) for n in (1, 4)
    ]
    for job in jobs:
        first = 0.003 if job[1] == 1 else 0.027
        best = climb(lambda rate, job=job: run(*job, rate, 0)[0], first)
        scores = [run(*job, best, seed)[1] for seed in SEEDS]
        print("|", *(f"{x} |" for x in (*job, cell(scores), best)), flush=True)


if __name__ == "__main__":
    main()
