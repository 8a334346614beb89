"""Many seeds and hyper-parameters as one vmapped program. Needs the `sweep` extra."""

import functools
import itertools
import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from compjax._jaxpr import steering
from compjax._sweep.lanes import Experiment, run_lanes


class Sweep(NamedTuple):
    """The result of `sweep`.

    Attributes:
        history: An `xarray.Dataset` with the loss and each metric. Its dimensions are
            the grid's names, then ``seed`` and ``step``.
        params: The final parameters, as NumPy arrays that lead with the grid's axes
            and the seed's.
    """

    history: Any
    params: Any

    def plot(self, metric: str = "loss", ax: Any = None) -> Any:
        """Draws each setting's median over seeds, in a band between the quartiles.

        Seeds that diverged are left out from there on, and counted in the legend.

        Returns:
            The matplotlib axes.
        """
        if ax is None:
            from matplotlib import pyplot

            _, ax = pyplot.subplots(layout="constrained")
        curves = self.history[metric]
        names = curves.dims[:-2]
        lines, labels = [], []
        for index in np.ndindex(curves.shape[:-2]):
            runs = curves.values[index]
            runs = np.where(np.isfinite(runs), runs, np.nan)
            with warnings.catch_warnings(action="ignore"):  # All seeds may be NaN.
                low, median, high = np.nanquantile(runs, [0.25, 0.5, 0.75], axis=0)
            (line,) = ax.plot(curves.step, median)
            ax.fill_between(
                curves.step, low, high, color=line.get_color(), alpha=0.2, lw=0
            )
            label = [
                f"{n}={curves[n].values[i]}" for n, i in zip(names, index, strict=True)
            ]
            if diverged := np.isnan(runs[:, -1]).sum():
                label.append(f"{diverged} diverged")
            lines.append(line)
            labels.append(", ".join(label))
        ax.set_xlabel("step")
        ax.set_ylabel(metric, parse_math=False)
        if any(labels):
            for text in ax.legend(lines, labels, fontsize="small").get_texts():
                text.set_parse_math(False)
        return ax


def sweep(
    optimizer: Callable[..., optax.GradientTransformationExtraArgs],
    init: Callable[[jax.Array], Any],
    sample: Callable[[jax.Array, Any], Any],
    data: Any = None,
    *,
    steps: int,
    grid: Mapping[str, Sequence[Any]] | None = None,
    seeds: int | Sequence[int] = 5,
    metrics: Callable[[Any, Any], Mapping[str, jax.Array]] | None = None,
    records: int = 50,
    memory: int | None = None,
    progress: bool = True,
) -> Sweep:
    """Trains once for every seed and every point of a grid.

    The runs are the lanes of a `jax.vmap`, spread over the local devices. With
    ``init_key, key = jax.random.split(jax.random.key(seed))``, a run starts from
    ``init(init_key)`` and at step k trains on ``sample(jax.random.fold_in(key, k),
    data)``. So all settings see the same batches.

    Args:
        optimizer: ``optimizer(**setting)`` gives a chain with compjax at its head.
        init: ``init(key)`` gives the first parameters.
        sample: ``sample(key, data)`` gives a batch.
        data: A pytree of arrays that all runs share.
        steps: The length of each run.
        grid: The values of each of the optimiser's keywords. Floats are vmapped, and
            so are the ints listed with them. Any other value, such as ``"auto"``, gets
            a program of its own.
        seeds: The seeds, or how many.
        metrics: ``metrics(params, data)`` gives scalars, by name, to record.
        records: How many times in a run to record the loss and the metrics.
        memory: The bytes to use on each device; by default half of what is free. A
            grid that needs more runs in chunks.
        progress: Whether to show a progress bar.
    """
    import xarray
    from tqdm.auto import tqdm

    axes = {name: _values(name, values) for name, values in (grid or {}).items()}
    if reserved := {"seed", "step", "loss"} & set(axes):
        raise ValueError(
            f"The names {sorted(reserved)} are taken. Rename them in grid."
        )
    axes["seed"] = _values("seeds", range(seeds) if isinstance(seeds, int) else seeds)
    if steps < 1 or records < 1:
        raise ValueError(
            f"steps and records must be 1 or more, not {steps}, {records}."
        )
    stops = np.unique(np.ceil(np.linspace(0, steps, records + 1)[1:]).astype(int))

    shape = tuple(map(len, axes.values()))
    programs = _programs(optimizer, axes)
    keys = _keys(jnp.array(axes["seed"]))
    order, results = [], []
    with tqdm(
        total=math.prod(shape) * steps,
        unit="step",
        unit_scale=True,
        disable=not progress,
    ) as bar:
        for fixed, positions, lanes in programs:
            experiment = Experiment(
                functools.partial(optimizer, **fixed), init, sample, metrics, keys
            )
            results += run_lanes(experiment, lanes, data, stops, memory, bar.update)
            order += positions

    def arrange(*chunks: np.ndarray) -> np.ndarray:
        runs = np.concatenate(chunks)[np.argsort(order)]
        return runs.reshape(shape + runs.shape[1:])

    history, params = jax.tree.map(arrange, *results)
    coordinates = {name: _coordinate(values) for name, values in axes.items()}
    dataset = xarray.Dataset(
        {name: ((*axes, "step"), curves) for name, curves in history.items()},
        coords={**coordinates, "step": stops},
    )
    return Sweep(dataset, params)


@jax.jit(compiler_options=steering.RUN_ONCE)
def _keys(seeds: jax.Array) -> jax.Array:
    return jax.vmap(lambda seed: jax.random.split(jax.random.key(seed)))(seeds)


def _values(name: str, values: Any) -> list[Any]:
    if isinstance(values, np.ndarray | jax.Array):
        values = values.tolist()
    if isinstance(values, str) or not isinstance(values, Sequence) or not values:
        raise ValueError(f"{name} needs a list of one or more values, not {values!r}.")
    return list(values)


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float | np.number) and not isinstance(value, bool)


def _coordinate(values: list[Any]) -> np.ndarray:
    if all(map(_is_number, values)):
        return np.array(values)
    return np.fromiter(values, object)


def _programs(
    optimizer: Callable[..., Any], axes: dict[str, list[Any]]
) -> list[tuple[dict[str, Any], list[int], dict[str, np.ndarray]]]:
    """Splits the grid by the values that `vmap` cannot carry.

    Returns:
        For each program those values, its runs' positions in the flattened grid, and
        their other values as columns.
    """
    mapped = {"seed"} | {
        name
        for name, values in axes.items()
        if any(isinstance(v, float | np.floating) for v in values)
    }
    groups: dict[Any, dict[int, dict[str, Any]]] = {}
    points = itertools.product(*(enumerate(values) for values in axes.values()))
    for position, point in enumerate(points):
        lane, fixed = {}, []
        for name, (index, value) in zip(axes, point, strict=True):
            if name in mapped and _is_number(value):
                lane[name] = index if name == "seed" else float(value)
            else:
                fixed.append((name, index))
        if point[-1][0] == 0:  # Bad values can raise only before they are traced.
            optimizer(
                **{
                    name: value
                    for name, (_, value) in zip(axes, point[:-1], strict=False)
                }
            )
        groups.setdefault(tuple(fixed), {})[position] = lane
    return [
        (
            {name: axes[name][index] for name, index in fixed},
            list(lanes),
            jax.tree.map(lambda *column: np.array(column), *lanes.values()),
        )
        for fixed, lanes in groups.items()
    ]
