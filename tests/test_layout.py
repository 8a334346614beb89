"""The architecture of docs/contributing.md."""

import ast
import graphlib
import re
from pathlib import Path

import jax
import jax.numpy as jnp

import compjax

ROOT = Path(compjax.__file__).parent
LEVELS = {"_jaxpr": 0, "_rows": 1, "_markers": 2, "_mark": 3, "_tracking": 4}
SOURCES = {
    ".".join(path.relative_to(ROOT.parent).with_suffix("").parts): path.read_text()
    for path in ROOT.rglob("*.py")
}


def imports(module):
    for node in ast.walk(ast.parse(SOURCES[module])):
        if isinstance(node, ast.ImportFrom):
            names = [node.module, *(f"{node.module}.{x.name}" for x in node.names)]
            yield from (name for name in names if name in SOURCES)


def test_imports_point_one_way():
    graph = {module: set(imports(module)) for module in SOURCES}
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(SOURCES)
    del graph["compjax.__init__"]
    for module, used in graph.items():
        own = module.split(".")[1]
        for folder in {name.split(".")[1] for name in used} - {own}:
            assert LEVELS.get(folder, 5) < LEVELS.get(own, 5), (module, folder)


def test_only_one_folder_knows_jaxs_internals():
    for module, source in SOURCES.items():
        assert "jax._src" not in source
        if not module.startswith("compjax._jaxpr"):
            assert not re.search(r"jax\.(extend|interpreters)", source), module


def test_a_step_runs_the_loss_once_and_has_no_cond():
    def loss(w, x):
        return jnp.mean(jnp.sin(compjax.standardize(jnp.tanh(w * x), 0)))

    estimator, x = compjax.gradient_estimator(loss), jnp.ones(3)
    text = str(jax.make_jaxpr(estimator.value_and_grad)(1.0, x, estimator.init(1.0, x)))
    assert (text.count("= tanh"), text.count("cond[")) == (1, 0)
