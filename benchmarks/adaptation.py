"""Adapts a classifier's statistics at test time, through two changes of domain.

python -m benchmarks.adaptation
"""

import functools

import jax
import numpy as np
import optax

import compjax
from benchmarks import datasets, fine_tuning, pretrained
from benchmarks.training import SEEDS, cell

LENGTH = 1024
DOMAINS = {
    "Clean": lambda x, rng: x,
    "Low contrast": lambda x, rng: 0.4 + 0.3 * x,
    "Noise": lambda x, rng: np.clip(x + rng.normal(0, 0.2, x.shape), 0, 1),
}


def source(seed):
    """The ResNet of `fine_tuning`, after BatchNorm at batch 32 on Fashion-MNIST."""
    job = "small", "Fashion-MNIST", 2048
    model, train, _ = fine_tuning.compiled("small", "BatchNorm", 32, "float32")
    data, variables = fine_tuning.start(*job, seed, model, None)
    rate = fine_tuning.best_rate(*job, "BatchNorm", 32)
    return model, train(variables, data, datasets.shuffled(2048, 32, 64, seed), rate)


def stream(seed):
    """New images from each domain in turn, and their labels."""
    images, labels = datasets.fashion_mnist("t10k")
    rng = np.random.default_rng(seed)
    rows = rng.permutation(len(labels))[: LENGTH * len(DOMAINS)].reshape(-1, LENGTH)
    changed = [f(images[i], rng) for f, i in zip(DOMAINS.values(), rows, strict=True)]
    images = pretrained.prepare(np.concatenate(changed, dtype=np.float32), 32)
    return np.asarray(images), labels[rows]


@functools.cache
def predictor(model, method):
    """``init(params, batch)`` and ``predict(params, batch, state)``."""
    model = compjax.linen.convert(model) if method == "FullNorm" else model

    def entropy(params, batch):
        """Only its statistics are wanted, so it has no gradient."""
        variables = {"params": params, "batch_stats": batch[1]}
        train = method != "Frozen"
        logits, new = model.apply(variables, batch[0], train, mutable="batch_stats")
        value = optax.softmax_cross_entropy(logits, jax.nn.softmax(logits)).mean()
        return jax.lax.stop_gradient(value), (logits, new["batch_stats"])

    estimator = compjax.gradient_estimator(entropy, has_aux=True)

    def init(params, batch):
        return estimator.init(params, batch) if method == "FullNorm" else None

    @jax.jit
    def predict(params, batch, state):
        if state is None:
            return entropy(params, batch)[1], None
        (_, aux), _, state = estimator.value_and_grad(params, batch, state)
        return aux, state

    return init, predict


def as_renorm(variables):
    params, stats = dict(variables["params"]), {}
    for name, old in variables["batch_stats"].items():
        params[name], stats[name] = pretrained.renorm_variables(params[name], old)
    return {"params": params, "batch_stats": stats}


def accuracies(model, variables, method, size, seed):
    """The accuracy in each domain, of predictions made as the images come."""
    if method == "Renorm":
        model, variables = model.clone(renorm=True, momentum=0.99), as_renorm(variables)
    (init, predict), (images, labels) = predictor(model, method), stream(seed)
    params, stats, found = variables["params"], variables["batch_stats"], []
    state = init(params, (images[:size], stats))
    for batch in np.split(images, len(images) // size):
        (logits, stats), state = predict(params, (batch, stats), state)
        found.append(np.asarray(logits).argmax(-1))
    return 100 * np.mean(np.reshape(found, labels.shape) == labels, 1)


def main():
    sources = [source(seed) for seed in SEEDS]
    print(f"| Layer | Batch | {' | '.join(DOMAINS)} |")
    jobs = [
        ("FullNorm", 1),
        ("Frozen", 64),
        ("BatchNorm", 64),
        ("BatchNorm", 32),
        ("BatchNorm", 1),
        ("Renorm", 1),
    ]
    for job in jobs:
        scores = [accuracies(*sources[seed], *job, seed) for seed in SEEDS]
        print(
            "|",
            *(f"{x} |" for x in (*job, *map(cell, np.transpose(scores)))),
            flush=True,
        )


if __name__ == "__main__":
    main()
