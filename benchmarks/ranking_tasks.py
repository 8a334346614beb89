"""The data, first weights, batches and test metrics that compjax and LibAUC share."""

import functools

import numpy as np

from benchmarks import datasets

SEEDS = 3
LEARNING_RATES = (3e-5, 1e-4, 3e-4, 1e-3, 3e-3)
GAMMAS = (0.1, 0.5, 0.9, 1.0)
TASKS = {  # The batch size and the number of passes.
    "average_precision": (64, 15),
    "partial_auc": (64, 15),
    "contrastive": (8, 10),
}
AUC_TEMPERATURE, CONTRASTIVE_TEMPERATURE = 1.0, 0.1


@functools.cache
def data(task):
    """The training set and the test set.

    For ranking: images, and whether each is a shirt. Only one shirt in four is kept
    for training, so 2.7% of 20,000 images are. For contrast: the upper and the lower
    halves of 5,000 images.
    """
    (x, y), (test_x, test_y) = (datasets.fashion_mnist(s) for s in ("train", "t10k"))
    x, test_x = ((v.reshape(len(v), -1) - 0.286) / 0.353 for v in (x, test_x))
    if task == "contrastive":
        return [
            tuple(map(np.ascontiguousarray, np.split(v[:5000], 2, 1)))
            for v in (x, test_x)
        ]
    keep = np.flatnonzero((y != 6) | (np.arange(len(y)) % 4 == 0))[:20_000]
    return (x[keep], np.float32(y[keep] == 6)), (test_x, test_y == 6)


def weights(task, seed):
    """One perceptron, 784-128-1, or two towers, 392-128-32: w1, b1, w2, b2 each."""
    rng = np.random.default_rng(seed)
    towers, m, n = (2, 392, 32) if task == "contrastive" else (1, 784, 1)

    def layer(m, n):
        return np.float32(rng.normal(size=(m, n)) / np.sqrt(3 * m)), np.zeros(
            n, np.float32
        )

    return [[*layer(m, 128), *layer(128, n)] for _ in range(towers)]


def tower(weights, x, relu):
    w1, b1, w2, b2 = weights
    return relu(x @ w1 + b1) @ w2 + b2


def batches(task, seed):
    """Row ids by pass and step. Uniform shuffles, so some batches have no positive."""
    (size, passes), rows = TASKS[task], len(data(task)[0][0])
    rng, steps = np.random.default_rng(seed), rows // size
    return np.stack(
        [
            rng.permutation(rows)[: steps * size].reshape(steps, size)
            for _ in range(passes)
        ]
    ).astype(np.int32)


def metric(task, weights):
    """In percent: average precision, the AUC to 10% false positives, or recall@10."""
    from sklearn.metrics import average_precision_score, roc_auc_score

    x, y = data(task)[1]
    outputs = [
        tower(w, v, lambda h: np.maximum(h, 0))
        for w, v in zip(weights, (x, y), strict=False)
    ]
    if not all(np.isfinite(output).all() for output in outputs):
        return 0.0
    if task == "average_precision":
        return 100 * average_precision_score(y, outputs[0][:, 0])
    if task == "partial_auc":
        return 100 * roc_auc_score(y, outputs[0][:, 0], max_fpr=0.1)
    a, b = (z / np.linalg.norm(z, axis=1, keepdims=True) for z in outputs)
    scores = a @ b.T
    return 100 * np.mean((scores > np.diag(scores)[:, None]).sum(1) < 10)
