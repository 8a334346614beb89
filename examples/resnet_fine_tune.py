"""Fine-tunes timm's ImageNet ResNet-18 on scikit-learn's digits, two at a time.

python resnet_fine_tune.py [--weights FOLDER]

It needs compjax[pretrained] and scikit-learn. Without a folder that holds timm's
model.safetensors, it downloads that from Hugging Face (47 MB).
"""

import argparse
from pathlib import Path

import flax.linen as nn
import jax
import numpy as np
import optax
from flax.traverse_util import unflatten_dict
from huggingface_hub import snapshot_download
from safetensors.numpy import load_file
from sklearn.datasets import load_digits
from tqdm import tqdm

import compjax

ROWS, SIDE = 600, 32


class ResNet18(nn.Module):
    classes: int

    @nn.compact
    def __call__(self, x, train=False):
        def unit(x, conv, norm, width, size=3, stride=1):
            layer = nn.Conv(
                width, (size, size), stride, size // 2, use_bias=False, name=conv
            )
            return nn.BatchNorm(not train, name=norm)(layer(x))

        x = nn.relu(unit(x, "conv1", "bn1", 64, 7, 2))
        x = nn.max_pool(x, (3, 3), (2, 2), [(1, 1), (1, 1)])
        for block in range(8):
            name, width = f"layer{block // 2 + 1}.{block % 2}.", 64 << block // 2
            stride = width // x.shape[-1]
            y = nn.relu(unit(x, name + "conv1", name + "bn1", width, 3, stride))
            y = unit(y, name + "conv2", name + "bn2", width)
            if stride == 2:
                x = unit(x, name + "downsample.0", name + "downsample.1", width, 1, 2)
            x = nn.relu(x + y)
        return nn.Dense(self.classes, name="fc")(x.mean((1, 2)))


def load(folder=None):
    """timm's weights as linen's variables."""
    file = "model.safetensors"
    folder = folder or snapshot_download("timm/resnet18.a1_in1k", allow_patterns=file)
    found = {}
    for key, x in load_file(Path(folder) / file).items():
        layer, name = key.rsplit(".", 1)
        if name.startswith("running_"):
            found["batch_stats", layer, name.removeprefix("running_")] = x
        elif x.ndim > 1:
            found["params", layer, "kernel"] = x.transpose(*range(2, x.ndim), 1, 0)
        elif x.ndim:
            found["params", layer, "scale" if name == "weight" else "bias"] = x
    return unflatten_dict(found)


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--weights", help="a folder with timm's model.safetensors")
    model, variables = ResNet18(10), load(parser.parse_args(argv).weights)
    variables["params"]["fc"] = optax.tree.zeros_like(
        {"kernel": np.empty((512, 10), np.float32), "bias": np.empty(10, np.float32)}
    )

    images, labels = load_digits(return_X_y=True)
    rows = np.random.default_rng(0).permutation(len(labels))[: ROWS + 400]
    images = (images[rows].reshape(-1, 8, 8, 1) / 16 - 0.45) / 0.225
    images = jax.image.resize(images, (len(rows), SIDE, SIDE, 3), "bilinear")
    (x, test_x), (y, test_y) = (np.split(a, [ROWS]) for a in (images, labels[rows]))

    # These two lines take the place of freezing BatchNorm.
    variables = compjax.linen.adopt(
        model.apply, variables, np.split(x, 20), progress=True
    )
    full_norm = compjax.linen.convert(model)

    def loss(params, batch):
        x, y, stats = batch
        variables = {"params": params, "batch_stats": stats}
        logits, new = full_norm.apply(variables, x, True, mutable="batch_stats")
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, y)
        return losses.mean(), new["batch_stats"]

    params, stats = variables["params"], variables["batch_stats"]
    tx = optax.chain(
        compjax.compositional_grad(loss, (x[:2], y[:2], stats), has_aux=True),
        optax.adam(optax.warmup_cosine_decay_schedule(0, 7e-4, 15, ROWS // 2)),
    )

    @jax.jit
    def step(params, stats, state, x, y):
        updates, state = tx.update(None, state, params, batch=(x, y, stats))
        stats = compjax.find_state(state).aux
        return optax.apply_updates(params, updates), stats, state

    state = tx.init(params)
    for rows in tqdm(np.arange(ROWS).reshape(-1, 2), "fine-tune"):
        params, stats, state = step(params, stats, state, x[rows], y[rows])

    # The result is an ordinary checkpoint of the original model.
    logits = jax.jit(model.apply)({"params": params, "batch_stats": stats}, test_x)
    accuracy = (logits.argmax(-1) == test_y).mean()
    print(f"Test accuracy: {accuracy:.1%}")
    return accuracy


if __name__ == "__main__":
    main()
