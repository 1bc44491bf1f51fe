"""Writing of Parquet files, with astropy's metadata and with that of VOParquet, which TOPCAT reads."""

import io
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from astropy.table import Column, Table, represent_mixins_as_columns
from astropy.time import Time
from astropy.utils.data_info import serialize_context_as
from pyarrow import parquet

from bnnrg.catalogues.containers import VOTABLE_PARQUET_KEY
from bnnrg.catalogues.text_storage import replace_values
from bnnrg.catalogues.votable_writer import build_votable


def write_parquet(path: Path, table: Table) -> None:
    """Write native nulls and timestamps, beside astropy's mask columns and instead of its Julian dates."""
    table, native_arrays, metadata = Table(table, copy=False), {}, {}
    for name, column in list(table.columns.items()):
        if isinstance(column, Time) and column.scale == "utc" and column.ndim == 1:
            native_arrays[name] = pa.array(column.unmasked.datetime64, mask=column.mask)
            info = column.info
            table[name] = Column(np.zeros(len(table), np.int64), description=info.description, meta=info.meta)
        elif isinstance(column, Column) and column.dtype.kind == "T":
            native_arrays[name] = pa.array(texts := column.tolist(), pa.string())
            metadata[f"table::len::{name}".encode()] = str(max(map(len, texts)))
            table[name] = replace_values(column, np.zeros(len(table), "U1"))
    table.write(path, format="parquet", overwrite=True)

    arrow_table = parquet.read_table(path)
    for index, field in enumerate(arrow_table.schema):
        values = native_arrays.get(field.name, arrow_table[index])
        if (mask_name := f"{field.name}.mask") in arrow_table.column_names and not field.type.num_fields:
            values = pc.if_else(arrow_table[mask_name], None, values)
        arrow_table = arrow_table.set_column(index, field.name, values)
    metadata[b"IVOA.VOTable-Parquet.version"] = "1.0"
    metadata[VOTABLE_PARQUET_KEY] = _describe_columns(table)
    parquet.write_table(arrow_table.replace_schema_metadata(arrow_table.schema.metadata | metadata), path)


def _describe_columns(table: Table) -> str:
    """Return a VOTable without rows, with a field for each column of the file."""
    with serialize_context_as("parquet"):
        stored_table = represent_mixins_as_columns(table)
    columns = {}
    for name, column in stored_table.columns.items():
        columns[name] = Column(column[:0].data, dtype=column.dtype)
        info = (table[name] if name in table.colnames else column).info
        columns[name].description, columns[name].meta = info.description, info.meta
        columns[name].unit = info.unit
    build_votable(Table(columns, meta=table.meta)).to_xml(buffer := io.BytesIO())
    return buffer.getvalue().decode()
