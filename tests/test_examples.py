"""The scripts in examples/ do what they say."""

import ast
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    "script",
    sorted(Path(__file__).parent.parent.glob("examples/[a-z]*.py")),
    ids=lambda x: x.name,
)
def test_an_example_needs_nothing_else_from_the_repository(script):
    nodes = list(ast.walk(ast.parse(script.read_text())))
    modules = [x.name for n in nodes if isinstance(n, ast.Import) for x in n.names]
    modules += [n.module for n in nodes if isinstance(n, ast.ImportFrom)]
    assert "compjax" in modules
    assert not {x.split(".")[0] for x in modules} & {"benchmarks", "examples", "tests"}


@pytest.mark.filterwarnings("ignore:::skfolio", "ignore:::cvxpy")
def test_demo(tmp_path):
    pytest.importorskip("skfolio")
    from examples import demo

    gaps = demo.main(["--output", str(tmp_path / "demo.png")])
    assert 0 < 10 * gaps["compjax + Adam"] < gaps["plain Adam"]
    assert (tmp_path / "demo.png").read_bytes().startswith(b"\x89PNG")


def run(name):
    pytest.importorskip("sklearn")
    return pytest.importorskip(f"examples.{name}").main()


@pytest.mark.parametrize("name", ["linen_batch_one", "equinox_batch_one"])
def test_training_at_batch_one(name):
    assert run(name) > 0.95


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("name", ["haiku_batch_one", "keras_fit"])
def test_an_unedited_batch_norm_model_and_its_running_averages(name):
    accuracy, inputs, mean, variance = run(name)
    assert accuracy > 0.95
    assert abs((mean - inputs.mean(0)) / inputs.std(0)).max() < 0.1
    assert abs(variance / inputs.var(0) - 1).max() < 0.1


def test_fine_tuning():
    accuracies = run("nnx_fine_tune")
    assert accuracies["FullNorm"] > max(0.95, accuracies["BatchNorm"])


def test_lbfgs_matches_an_exact_solver():
    pytest.importorskip("sksurv")
    assert run("lbfgs") < 1e-5


def test_experts_specialise_only_under_the_global_balance_loss():
    results = run("mixture_of_experts")
    (plain_error, plain), (error, shares) = results["per batch"], results["global"]
    assert plain.max() < 0.5
    assert shares[-1].max(-1).min() > 0.9
    assert abs(shares.mean(1) - 0.25).max() < 0.05
    assert error < plain_error / 2
