"""What single operations do with the axes of their operands."""

from collections.abc import Callable, Sequence

import numpy as np

from compjax._jaxpr.graph import RESHAPES, Op, Value
from compjax._rows.traces import concrete, scalar

type RowAxes = Callable[[Value], tuple[int, ...]]

LINEAR = RESHAPES | frozenset(
    "add add_any concatenate neg pad psum psum_invariant pvary real reduce_sum "
    "reshard sharding_constraint stack stop_gradient".split()
)
PRODUCTS = frozenset({"mul", "dot_general", "conv_general_dilated"})
_MATRIX = frozenset("cholesky eig eigh geqrf householder_product lu qr svd".split())


def along(op: Op, k: int) -> Sequence[int]:
    """The axes of operand ``k`` along which an operation combines or moves entries.

    One that is not named here is taken to treat each row alone, if it keeps the rows.
    """
    name, params, shape = op.name, op.params, op.inputs[k].shape
    every = range(len(shape))
    if name == "dot_general":
        return params["dimension_numbers"][0][k]
    if name == "conv_general_dilated":
        _, feature, *spatial = params["dimension_numbers"][k]
        grouped = k == 0 and params["feature_group_count"] > 1
        return spatial if grouped else [feature, *spatial]
    if name == "gather" or name.startswith("scatter"):
        numbers = params["dimension_numbers"]
        field = (
            "start_index_map" if name == "gather" else "scatter_dims_to_operand_dims"
        )
        return () if k else getattr(numbers, field)
    if name in ("slice", "dynamic_slice", "dynamic_update_slice"):
        part = op.inputs[1] if name == "dynamic_update_slice" else op.outputs[0]
        return () if k else [i for i in every if part.shape[i] != shape[i]]
    if name == "pad":
        return [i for i in every if any(params["padding_config"][i])]
    if "window_dimensions" in params:
        return [i for i in every if params["window_dimensions"][i] > 1]
    if name == "fft":
        return every[-len(params["fft_lengths"]) :]
    if name in _MATRIX:
        return every[-2:]
    if name == "stack" or not shape:
        return ()
    for key in ("axes", "axis", "dimension", "dimensions"):
        if (axes := params.get(key)) is not None and name != "reshape":
            axes = axes if isinstance(axes, tuple) else (axes,)
            return [int(i) for i in axes if isinstance(i, int | np.integer)]
    return ()


def _reduces_rows(op: Op, axes: RowAxes) -> bool:
    return not set(along(op, 0)).isdisjoint(axes(op.inputs[0]))


def is_sum(op: Op, axes: RowAxes) -> bool:
    """Whether an operation adds up a term for each row."""
    if op.name == "scatter-add":
        return not axes(op.inputs[0]) and bool(axes(op.inputs[2]))
    return op.name in ("reduce_sum", "psum", "dot_general") and _reduces_rows(op, axes)


def is_peak(op: Op, axes: RowAxes) -> bool:
    """Whether it takes a maximum over rows."""
    return op.name in ("reduce_max", "pmax") and _reduces_rows(op, axes)


def is_position(indices: Value, column: int) -> bool:
    """Whether a column of a gather's or a scatter's indices is 0, 1, 2 and so on."""
    value = indices.before(["convert_element_type"])
    if value.made_by("concatenate"):
        if len(value.op.inputs) != value.shape[-1]:
            return False
        value = value.op.inputs[column]
    layout = "broadcast_in_dim", "convert_element_type", "reshape"
    value = value.before(layout)
    if value.made_by("select_n"):  # Indexing counts a negative index from the end.
        test, value = value.op.inputs[0], value.op.inputs[1].before(layout)
        if scalar(test.op.inputs[1] if test.made_by("lt") else test) != 0:
            return False
    if (array := concrete(value)) is not None:
        return np.array_equal(array.ravel(), np.arange(array.size))
    return value.made_by("iota")
