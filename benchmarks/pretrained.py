"""timm's ResNet-18 and ResNet-50 in Flax linen, with their ImageNet weights."""

import functools
from pathlib import Path

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from flax.traverse_util import unflatten_dict
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file

from benchmarks.networks import BatchRenorm, patches

BLOCKS = {"resnet18": (2, 2, 2, 2), "resnet50": (3, 4, 6, 3)}
MEAN, DEVIATION = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])


def convolve(x, kernel, strides, padding, **options):
    """A convolution. For small images on a CPU, a product is 2 to 3 times quicker."""
    if jax.default_backend() != "cpu" or x.shape[1] > 16:
        return jax.lax.conv_general_dilated(x, kernel, strides, padding, **options)
    return patches(x, len(kernel), strides[0]) @ kernel.reshape(-1, kernel.shape[-1])


class ResNet(nn.Module):
    """The first ``stages`` of the network and a head. Layers have timm's names."""

    architecture: str = "resnet18"
    stages: int = 4
    classes: int = 1000
    renorm: bool = False
    momentum: float = 0.9
    dtype: jax.typing.DTypeLike = jnp.float32

    @nn.compact
    def __call__(self, x, train):
        def unit(x, conv, norm, features, size, stride=1):
            options = {"use_bias": False, "conv_general_dilated": convolve}
            layer = functools.partial(nn.Conv, dtype=self.dtype, name=conv, **options)
            x = layer(features, (size, size), stride, size // 2)(x)
            if self.renorm:
                return BatchRenorm(train, self.momentum, name=norm)(x)
            options = {"momentum": self.momentum, "dtype": self.dtype, "name": norm}
            return nn.BatchNorm(not train, **options)(x)

        def block(x, name, width, stride):
            shapes = [(width, 3, stride), (width, 3)]
            if self.architecture == "resnet50":
                shapes = [(width, 1), (width, 3, stride), (4 * width, 1)]
            y = x
            for i, shape in enumerate(shapes, 1):
                y = nn.relu(y) if i > 1 else y
                y = unit(y, f"{name}.conv{i}", f"{name}.bn{i}", *shape)
            if x.shape != y.shape:
                names = f"{name}.downsample.0", f"{name}.downsample.1"
                x = unit(x, *names, y.shape[-1], 1, stride)
            return nn.relu(x + y)

        x = nn.relu(unit(x, "conv1", "bn1", 64, 7, 2))
        x = nn.max_pool(x, (3, 3), (2, 2), [(1, 1), (1, 1)])
        for stage, blocks in enumerate(BLOCKS[self.architecture][: self.stages]):
            for i in range(blocks):
                stride = 2 if stage and not i else 1
                x = block(x, f"layer{stage + 1}.{i}", 64 << stage, stride)
        logits = nn.Dense(self.classes, dtype=self.dtype, name="fc")(x.mean((1, 2)))
        return logits.astype(jnp.float32)


def checkpoint(architecture, folder=None):
    """timm's arrays, from Hugging Face or from a folder's model.safetensors."""
    name = "model.safetensors"
    if folder:
        return load_file(Path(folder) / name)
    return load_file(hf_hub_download(f"timm/{architecture}.a1_in1k", name))


def load(model, seed=0, folder=None):
    """The model's variables. A head that is not ImageNet's is drawn from the seed."""
    saved, found = checkpoint(model.architecture, folder), {}
    for layer, like in _shapes(model).items():
        weight, bias = saved[f"{layer}.weight"], saved.get(f"{layer}.bias")
        if layer == "fc" and like["kernel"].shape != weight.T.shape:
            draw = nn.initializers.lecun_normal()
            weight = draw(jax.random.key(seed), like["kernel"].shape).T
            bias = np.zeros(model.classes, np.float32)
        if layer == "fc":
            params = {"kernel": weight.T, "bias": bias}
        elif "kernel" in like:
            params = {"kernel": weight.transpose(2, 3, 1, 0)}
        else:
            mean, var = (saved[f"{layer}.running_{x}"] for x in ("mean", "var"))
            params, stats = {"scale": weight, "bias": bias}, {"mean": mean, "var": var}
            if model.renorm:
                params, stats = renorm_variables(params, stats)
            found["batch_stats", layer] = stats
        found["params", layer] = params
    return jax.tree.map(jnp.array, unflatten_dict(found))


def renorm_variables(params, stats):
    """A BatchNorm's variables, as those of a `BatchRenorm`."""
    mean, var, deviation = stats["mean"], stats["var"], np.sqrt(stats["var"] + 1e-5)
    weights = {"weights": [params["scale"], params["bias"]]}
    return weights, {"averages": [mean, var, deviation, mean, deviation]}


@functools.cache
def _shapes(model):
    images = jnp.zeros((1, 32, 32, 3))
    return jax.eval_shape(lambda: model.init(jax.random.key(0), images, False))[
        "params"
    ]


def prepare(images, side):
    """Grey images in [0, 1], as the network expects its input."""
    images = jax.image.resize(images, (len(images), side, side), "bilinear")
    return (images[..., None] - MEAN) / DEVIATION
