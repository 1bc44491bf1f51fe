"""Detection and reading of the self-describing text formats that astropy parses."""

import re
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from astropy.io import ascii
from astropy.io.ascii.ecsv import EcsvOutputter
from astropy.table import Table
from astropy.units import Unit

from bnnrg.catalogues.columns import create_text_array
from bnnrg.catalogues.text_columns import TextColumn, build_table

_COMMENTS = r"\A(?:#.*\n|\n)*+"
SIGNATURES = {
    ascii.Ecsv: r"\A# %ECSV",
    ascii.Cds: r"(?i)^\s*Byte-by-byte Description of",
    ascii.SExtractor: r"\A(?:#.*\n)*?# +1 +[A-Za-z].*\n(?:# +\d+ +\w.*\n)++(?!.*[,;])(?:\Z|(?:.* )?[-+]?\d)",
    ascii.Daophot: r"^#N .*\n#U .*\n#F ",
    ascii.Ipac: r"\A(?:\\.*\n|\s*\n)*+(?:\|.*\| *\n){1,4}+[^|+\n][^|\n]*$"
    r"|\A(?:\\.*\n|\s*\n)*+\|.*\n\| *(?:char|double|float|real|int|long) *\|",
    ascii.Tdat: r"^<HEADER>",
    ascii.AASTex: r"^\s*\\begin\{deluxetable",
    ascii.Latex: r"^\s*\\begin\{tabular",
    ascii.HTML: r"(?is)\A\s*<.*?<t[hd][ >]",
    ascii.Rdb: _COMMENTS + r".*\n\d*[SN](?:\t\d*[SN])+$",
    ascii.RST: r"\A\s*=+(?: +=+)+ *\n.*\n=+(?: +=+)+ *$",
    ascii.FixedWidthTwoLine: _COMMENTS + r"[^,;|\t\n]+\n *-+(?: +-+)+ *$",
}
"""The pattern at the start of a file of each format. Astropy's own guessing accepts wrong formats."""


class _TextOutputter(ascii.TableOutputter):
    """Builds a table from the parsed cells. Astropy's conversion would turn 007 into 7."""

    comments = ""

    def __call__(self, cols: list[Any], meta: Any) -> Table:
        return build_table(list(map(_convert_parsed_column, cols)), self.comments)


class _CompactEcsvOutputter(EcsvOutputter):
    """Stores a text column as objects if fixed-width strings would be mostly padding."""

    def _convert_vals(self, cols: list[Any]) -> None:
        text_columns = [col for col in cols if col.dtype == "str" and not col.subtype and not col.shape]
        for column in text_columns:
            column.data = create_text_array(column.str_vals)
        super()._convert_vals([col for col in cols if col not in text_columns])


def find_reader_class(prefix: str) -> Any:
    """Return astropy's reader class for the file that starts with ``prefix``, or None."""
    return next((cls for cls, pattern in SIGNATURES.items() if re.search(pattern, prefix, re.M)), None)


def find_cds_readme(path: Path) -> Path | None:
    """Return the path of the CDS ``ReadMe`` that describes the headerless data file ``path``, or None."""
    readme_path = path.with_name("ReadMe")
    if not readme_path.is_file():
        return None
    pattern = rf"(?i)Byte-by-byte Description of file:.*\s{re.escape(_get_cds_name(path))}\s"
    return readme_path if re.search(pattern, readme_path.read_text("latin-1")) else None


def read_ascii_table(text: str, reader_class: Any) -> Table:
    """Return the table in ``text``, which has the format of ``reader_class``."""
    if reader_class is ascii.Ecsv:
        reader = ascii.get_reader(reader_class, outputter_cls=_CompactEcsvOutputter, fill_values=[("", "0")])
    else:
        reader = ascii.get_reader(reader_class, outputter_cls=_TextOutputter)
        reader.outputter.comments = "\n".join(re.findall(r"^(?:[\\%]|#(?! +\d)).*", text, re.M))
    return reader.read(text.removesuffix("\n").split("\n"))


def read_cds_table(text: str, path: Path, readme_path: Path) -> Table:
    """Return the table in ``text``, which is the content of the data file ``path`` of a CDS catalogue."""
    reader = ascii.get_reader(ascii.Cds, outputter_cls=_TextOutputter, readme=str(readme_path))
    reader.data.table_name = _get_cds_name(path)
    return reader.read(text.splitlines())


def _get_cds_name(path: Path) -> str:
    return re.sub(r"\.(gz|bz2|xz)$", "", path.name)


def _convert_parsed_column(column: Any) -> TextColumn:
    # Astropy creates these attributes only for the formats that have them.
    attributes = vars(column)
    cells = pa.array(
        column.str_vals, pa.string(), mask=np.asarray(attributes["mask"]) if "mask" in attributes else None
    )
    is_numeric = issubclass(column.type, ascii.NumType)
    is_declared = column.type is not ascii.AllType and issubclass(column.type, ascii.NumType | ascii.StrType)
    unit = attributes.get("unit")
    return TextColumn(
        column.name,
        cells.fill_null(""),
        unit if unit is None else Unit(unit, parse_strict="silent"),
        attributes.get("description"),
        attributes.get("meta", {}).get("ucd"),
        is_numeric if is_declared else None,
    )
