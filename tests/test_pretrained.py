"""timm's ImageNet ResNets, as the benchmarks and the example load them."""

import jax
import numpy as np
import optax
import pytest

import compjax
from tests.helpers import assert_close

for name in ("flax", "huggingface_hub", "sklearn"):
    pytest.importorskip(name)
pretrained = pytest.importorskip("benchmarks.pretrained")
example = pytest.importorskip("examples.resnet_fine_tune")

pytestmark = pytest.mark.download


def photographs(side):
    """Four crops of scikit-learn's two photographs."""
    from sklearn.datasets import load_sample_images

    crops = [
        x[:, i : i + 427] / 255 for x in load_sample_images().images for i in (0, 200)
    ]
    images = jax.image.resize(np.float32(crops), (4, side, side, 3), "bilinear")
    return np.asarray((images - pretrained.MEAN) / pretrained.DEVIATION)


@pytest.mark.parametrize("architecture", ["resnet18", "resnet50"])
def test_the_outputs_are_timms(architecture):
    timm, torch = map(pytest.importorskip, ("timm", "torch"))
    images, model = photographs(224), pretrained.ResNet(architecture)
    with torch.no_grad():
        theirs = timm.create_model(f"{architecture}.a1_in1k", pretrained=True).eval()
        expected = theirs(torch.tensor(images).permute(0, 3, 1, 2)).numpy()
    found = [
        jax.jit(model.apply, static_argnums=2)(pretrained.load(model), images, False)
    ]
    if architecture == "resnet18":
        found.append(jax.jit(example.ResNet18(1000).apply)(example.load(), images))
    for logits in found:
        assert_close(logits, expected, rtol=0, atol=1e-3)


def test_a_folder_serves_as_the_hub_does(tmp_path):
    from safetensors.numpy import save_file

    save_file(pretrained.checkpoint("resnet18"), tmp_path / "model.safetensors")
    assert_close(
        example.load(tmp_path), pretrained.load(pretrained.ResNet(), 0, tmp_path)
    )


def test_its_first_images_at_batch_one_get_its_own_answers():
    model, images = example.ResNet18(1000), photographs(128)
    converted, forward, saved = (
        compjax.linen.convert(model),
        jax.jit(model.apply),
        example.load(),
    )
    expected = forward(saved, images)

    def loss(params, batch):
        variables = {"params": params, "batch_stats": batch[1]}
        logits, new = converted.apply(variables, batch[0], True, mutable="batch_stats")
        return jax.nn.logsumexp(logits, 1).mean(), (logits, new["batch_stats"])

    estimator = compjax.gradient_estimator(loss, has_aux=True)
    step = jax.jit(estimator.value_and_grad)
    first = estimator.init(saved["params"], (images[:1], saved["batch_stats"]))
    # These photographs are not ImageNet, so its statistics move unless it is adopted.
    adopted = compjax.linen.adopt(model.apply, saved, [images])
    for variables, count in ((saved, 1), (adopted, 4)):
        params, stats, state = variables["params"], variables["batch_stats"], first
        for k in range(count):
            (_, (logits, stats)), grads, state = step(
                params, (images[k, None], stats), state
            )
            assert logits.argmax() == expected[k].argmax()
            assert (
                np.std(logits - expected[k]) < (0.1 if k else 1e-4) * expected[k].std()
            )
            assert 0 < optax.tree.norm(grads) < np.inf


def test_the_example():
    assert example.main([]) > 0.9
