"""Each lane of a sweep is its own single run."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import compjax
from tests.helpers import X, assert_close, normal, squared_gap, train

xarray = pytest.importorskip("xarray")

STEPS = 12


def optimizer(learning_rate, rate="auto", loss=squared_gap, example=X):
    head = compjax.compositional_grad(loss, example, rate=rate, warmup_steps=0)
    return optax.chain(head, optax.sgd(learning_rate))


def init(key):
    return jax.random.normal(key)


def sample(key, data):
    return jax.random.choice(key, data, (2,))


def single_run(tx, seed, init=init, data=X):
    init_key, key = jax.random.split(jax.random.key(seed))
    batches = jnp.stack(
        [sample(jax.random.fold_in(key, k), data) for k in range(STEPS)]
    )
    params, state = train(tx, init(init_key), batches)
    return params, state[0].loss


def run(**options):
    return compjax.sweep(
        optimizer,
        init,
        sample,
        X,
        steps=STEPS,
        records=4,
        grid={"learning_rate": [0.01, 1e20], "rate": [1, "auto", 0.3]},
        seeds=[3, 5, 8],
        metrics=lambda w, data: {"true loss": squared_gap(w, data)},
        **options,
    )


@pytest.fixture(scope="module")
def result():
    return run(progress=False)


def test_the_history_is_labelled(result):
    assert result.history["loss"].dims == ("learning_rate", "rate", "seed", "step")
    assert result.history.step.values.tolist() == [3, 6, 9, 12]
    assert result.params.shape == (2, 3, 3)


@pytest.mark.parametrize(("index", "rate"), [(0, 1), (1, "auto"), (2, 0.3)])
def test_a_lane_equals_its_single_run_beside_lanes_that_diverge(result, index, rate):
    assert not np.isfinite(result.params[1]).any()
    w, loss = single_run(optimizer(0.01, rate), seed=5)
    last = result.history.sel(learning_rate=0.01, rate=rate, seed=5, step=STEPS)
    found = result.params[0, index, 1], last["loss"].item(), last["true loss"].item()
    assert_close(found, (w, loss, squared_gap(w, X)), rtol=1e-4)


def test_chunks_on_several_devices_change_nothing(result, monkeypatch, capsys):
    from compjax._sweep.lanes import _Chunk

    original, shardings = _Chunk.run, []

    def spy(chunk, chunks, *args):
        shardings.extend(
            (len(x["seed"]), x["seed"].sharding.num_devices) for x in chunks
        )
        return original(chunk, chunks, *args)

    monkeypatch.setattr(_Chunk, "run", spy)
    xarray.testing.assert_allclose(run(memory=1).history, result.history, atol=1e-6)
    devices = min(jax.local_device_count(), 6)
    assert set(shardings) == {(devices, devices)}
    assert "100%" in capsys.readouterr().err


def test_threads_and_draws_that_settings_share_change_nothing(monkeypatch):
    monkeypatch.setattr("compjax._sweep.lanes._threads", lambda: 2)
    monkeypatch.setattr(jax, "local_devices", lambda: jax.devices()[:1])
    rates, seeds = [0.01, 0.02, 0.03], [7, 4, 7]
    grid = {"learning_rate": rates}
    found = compjax.sweep(
        optimizer, init, sample, X, steps=STEPS, grid=grid, seeds=seeds, progress=False
    )
    for i, j in ((0, 0), (1, 1), (2, 2)):
        expected = single_run(optimizer(rates[i]), seeds[j])
        assert_close(
            (found.params[i, j], found.history["loss"].values[i, j, -1]),
            expected,
            rtol=1e-4,
        )


def test_convolutions_are_stepped_from_python():
    images = normal(0, 6, 1, 5)

    def loss(kernel, x):
        return compjax.mean(jax.lax.conv(x, kernel, (1,), "SAME") ** 2) ** 2

    def kernel(key):
        return jax.random.normal(key, (1, 1, 3)) / 3

    def build():
        return optimizer(0.01, loss=loss, example=images)

    found = compjax.sweep(
        build, kernel, sample, images, steps=STEPS, seeds=2, progress=False
    )
    assert_close(found.params[1], single_run(build(), 1, kernel, images)[0], rtol=1e-4)


def test_the_plot_shows_medians_and_counts_diverged_seeds(result):
    axes = pytest.importorskip("matplotlib.figure").Figure().subplots()
    result.plot("true loss", axes)
    labels = [text.get_text() for text in axes.get_legend().get_texts()]
    assert labels[1] == "learning_rate=0.01, rate=auto"
    assert labels[4] == "learning_rate=1e+20, rate=auto, 3 diverged"
    assert len(axes.collections) == 6
    assert_close(
        axes.lines[1].get_ydata(),
        result.history["true loss"][0, 1].median("seed").values,
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"grid": {"learning_rate": [0.1], "rate": [0.5, 2.0]}}, r"in \(0, 1\]"),
        ({"grid": {"learning_rate": 0.1}}, "needs a list"),
        ({"grid": {"seed": [1]}}, "are taken"),
        ({"seeds": 0}, "needs a list"),
        ({"steps": 0}, "1 or more"),
        ({"metrics": lambda w, data: {"rows": data}}, "dict of scalars"),
    ],
)
def test_bad_arguments(options, message):
    options = {
        "steps": 1,
        "grid": {"learning_rate": [0.1]},
        "progress": False,
        **options,
    }
    with pytest.raises((TypeError, ValueError), match=message):
        compjax.sweep(optimizer, init, sample, X, **options)


def test_a_swept_float_does_not_widen_the_state():
    def build(momentum):
        return optax.chain(
            compjax.compositional_grad(squared_gap, X), optax.sgd(0.01, momentum)
        )

    def half(key):
        return jnp.ones((), jnp.bfloat16)

    found = compjax.sweep(
        build,
        half,
        sample,
        X,
        steps=STEPS,
        grid={"momentum": [0.5, 0.25]},
        seeds=1,
        progress=False,
    )
    assert_close(
        float(found.params[0, 0]), float(single_run(build(0.5), 0, half)[0]), atol=0.05
    )
