"""Converts tables of Python objects to the JSON that the library reads."""

import datetime
import decimal
import json
import math
import os
import sys
from collections.abc import Iterable, Mapping
from typing import Any

from .errors import InvalidDataError


def read_rows(data: Any, parameter: str, text_column: str) -> list[Mapping[str, Any]]:
    """Reads a DataFrame, a dict of columns, or an iterable of dicts or strings. A string is a `text_column`."""
    pandas = sys.modules.get("pandas")
    if pandas is not None and isinstance(data, pandas.DataFrame):
        if not data.columns.is_unique:
            raise InvalidDataError(f"`{parameter}` has duplicate column names; rename them")
        index_names = [name for name in data.index.names if name is not None and name not in data.columns]
        frame = data.reset_index(index_names) if index_names else data
        # `to_dict` would widen a float32, which changes its decimal form.
        data = _transpose_columns({name: column.array for name, column in frame.items()}, parameter)
    elif hasattr(data, "to_dicts"):  # polars
        data = data.to_dicts()
    elif hasattr(data, "to_pylist"):  # pyarrow
        data = data.to_pylist()
    elif isinstance(data, Mapping):
        data = _transpose_columns(data, parameter)
    if not isinstance(data, Iterable):
        raise TypeError(
            f"`{parameter}` must be a DataFrame or an iterable of dicts, got {type(data).__name__}"
        )
    rows = [{text_column: row} if isinstance(row, str) else row for row in data]
    for index, row in enumerate(rows):
        if not isinstance(row, Mapping):
            raise TypeError(f"`{parameter}`[{index}] must be a dict or a str, got {type(row).__name__}")
    return rows


def _transpose_columns(columns: Mapping[str, Any], parameter: str) -> list[dict[str, Any]]:
    lengths = {
        len(column) if hasattr(column, "__len__") and not isinstance(column, str) else None
        for column in columns.values()
    }
    if len(lengths) > 1 or None in lengths:
        raise InvalidDataError(
            f"a dict in `{parameter}` must map each column name to a list of the same length; put a single row in a list"
        )
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def convert_value(value: Any) -> Any:
    """Returns the equivalent JSON value. Missing values of pandas and NumPy become `None`."""
    pandas = sys.modules.get("pandas")
    if isinstance(value, float):
        return None if math.isnan(value) else str(value) if math.isinf(value) else value
    if value is None or isinstance(value, str | int):
        return value
    if pandas is not None and (value is pandas.NA or value is pandas.NaT):
        return None
    if isinstance(value, Mapping):
        return {str(key): convert_value(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [convert_value(item) for item in value]
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, datetime.date | datetime.time | decimal.Decimal):
        return str(value)
    if hasattr(value, "dtype"):
        # A float32 has a shorter decimal form than the float64 of the same value.
        is_float_scalar = getattr(value.dtype, "kind", None) == "f" and value.ndim == 0
        return convert_value(float(str(value)) if is_float_scalar else value.tolist())
    # The default repr contains an address, which would change the dataset's hash in every process.
    return f"<{type(value).__name__}>" if " at 0x" in repr(value) else str(value)


def encode_json(value: Any) -> str:
    return json.dumps(convert_value(value))


def encode_json_lines(rows: Iterable[Mapping[str, Any]]) -> str:
    return "".join(f"{encode_json(row)}\n" for row in rows)


def encode_team(team: Any) -> str:
    """Encodes one dict per agent, or a dict with the keys of a team file. The extension module calls this."""
    if isinstance(team, Mapping):
        return encode_json(team)
    if not isinstance(team, Iterable):
        raise TypeError(f"`team` must be a path, a list of dicts or a dict, got {type(team).__name__}")
    return encode_json({"agent": list(team)})
