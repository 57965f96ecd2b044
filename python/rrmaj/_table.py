"""A list of rows that converts to a DataFrame."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import pandas

_NULLABLE_DTYPES = {int: "Int64", bool: "boolean"}


class Table(list[dict[str, Any]]):
    """A list of dicts, one per row."""

    @property
    def columns(self) -> list[str]:
        return list(dict.fromkeys(column for row in self for column in row))

    def to_pandas(self) -> pandas.DataFrame:
        """Returns a DataFrame. Integer and boolean columns with missing values get nullable dtypes."""
        try:
            import pandas
        except ModuleNotFoundError as error:
            raise ModuleNotFoundError(
                "`to_pandas` needs pandas; run `pip install pandas`", name="pandas"
            ) from error
        columns: dict[str, Any] = {}
        for column in self.columns:
            values = [row.get(column) for row in self]
            types = {type(value) for value in values if value is not None}
            is_nullable = len(types) == 1 and any(value is None for value in values)
            columns[column] = pandas.Series(
                values, dtype=_NULLABLE_DTYPES.get(types.pop()) if is_nullable else None
            )
        return pandas.DataFrame(columns)

    def __repr__(self) -> str:
        return f"<Table of {len(self)} rows, starting with {self[0]!r}>" if self else "<Table of 0 rows>"


def rename_chunk_column(row: Mapping[str, Any]) -> dict[str, Any]:
    """The files call K `chunk`. In Python it has the name of its keyword."""
    return {"k" if column == "chunk" else column: value for column, value in row.items()}
