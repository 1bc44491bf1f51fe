"""Writing of VOTables, whose ``PARAM`` elements hold the table's metadata."""

import re
from pathlib import Path
from typing import Any

import numpy as np
from astropy.io.votable.tree import Param, VOTableFile
from astropy.table import Column, Table, represent_mixins_as_columns
from astropy.time import Time

from bnnrg.catalogues.text_storage import read_texts, replace_values

WIDER_TYPES = {"i1": np.int16, "u2": np.int32, "u4": np.int64, "u8": np.int64, "f2": np.float32}
"""The replacement of each data type that VOTable lacks."""
PARAMETER_TYPES = {bool: "boolean", int: "long", float: "double", str: "unicodeChar"}
CONTROL_CHARACTER_PATTERN = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f]")


def write_votable(path: Path, table: Table) -> None:
    """Write ``table`` in the serialisation BINARY2, which keeps whitespace and the nulls of every type."""
    with path.open("wb") as file:
        build_votable(table).to_xml(file, tabledata_format="binary2")


def build_votable(table: Table) -> VOTableFile:
    """Return ``table`` as a VOTable document, with the unit, UCD and description of each column."""
    columns = {name: _convert_column(column) for name, column in table.columns.items()}
    plain_table = represent_mixins_as_columns(Table(columns, copy=False))
    document = VOTableFile.from_table(plain_table)
    element = document.get_first_table()
    for field in element.fields:
        if field.datatype == "bit":
            field.datatype = "boolean"
    for key, value in table.meta.items():
        if (datatype := PARAMETER_TYPES.get(type(value))) and not CONTROL_CHARACTER_PATTERN.search(
            str(value)
        ):
            array_size = "*" if isinstance(value, str) else None
            element.params.append(
                Param(document, f"meta_{len(element.params)}", key, value, datatype, array_size)
            )
    return document


def _convert_column(column: Any) -> Any:
    if isinstance(column, Time):
        times = np.where(column.mask, "", column.unmasked.isot)
        column = Column(times, description=column.info.description, meta=column.info.meta)
    if not isinstance(column, Column):
        return column
    if (texts := read_texts(column)) is not None:
        column = replace_values(column, np.array(texts, object))
        datatype = "char" if all(map(str.isascii, texts)) else "unicodeChar"
        column.meta |= {"_votable_string_dtype": datatype, "_votable_arraysize": "*"}
    elif wider_type := WIDER_TYPES.get(column.dtype.str[1:]):
        if column.dtype.kind == "u" and np.ma.filled(column.data, 0).max(initial=0) > np.iinfo(np.int64).max:
            raise ValueError(f"column {column.name} exceeds the range of int64")
        column = column.astype(wider_type)
    # A VOTable input's precision would round the values.
    column = column.copy(copy_data=False)
    column.meta = {key: value for key, value in column.meta.items() if key not in ("width", "precision")}
    return column
