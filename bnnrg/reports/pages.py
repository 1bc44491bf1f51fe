"""Rendering of HTML pages, with embedded figures and escaped text."""

import base64
import io
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from matplotlib.figure import Figure

from bnnrg import __version__
from bnnrg.errors import InputError
from bnnrg.storage import PathLike, write_text

DOTS_PER_INCH = 130
SIGNATURE = "Made by bnnrg"
"""Every page and figure contains this text."""


def render_png(figure: Figure, dots_per_inch: int = DOTS_PER_INCH) -> bytes:
    """Return ``figure`` encoded as PNG."""
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=dots_per_inch, metadata={"Software": SIGNATURE})
    return buffer.getvalue()


def render_pdf(figure: Figure) -> bytes:
    """Return ``figure`` encoded as PDF, without a date."""
    buffer = io.BytesIO()
    figure.savefig(buffer, format="pdf", metadata={"Creator": SIGNATURE, "CreationDate": None})
    return buffer.getvalue()


def check_generated(path: Path) -> None:
    """Raise ``InputError`` unless ``path`` is a page or figure that bnnrg wrote."""
    if SIGNATURE.encode() not in path.read_bytes():
        raise InputError(
            f"{path} exists and is not part of a bnnrg report; move it, or choose another output"
        )


def write_page(path: PathLike, template: str, **context: Any) -> None:
    """Render the file ``template`` of the package's templates with ``context``, and write it to ``path``."""
    environment = Environment(
        loader=PackageLoader("bnnrg.reports"), autoescape=True, undefined=StrictUndefined
    )
    environment.filters["encode_data_url"] = lambda png: (
        f"data:image/png;base64,{base64.b64encode(png).decode()}"
    )
    write_text(path, environment.get_template(template).render(version=__version__, **context))
