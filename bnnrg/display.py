"""HTML fragments for notebooks. All text is escaped, and is hidden from MathJax."""

import base64
import io
from collections.abc import Iterable, Sequence
from html import escape
from typing import Any

import numpy as np

THUMBNAIL_PIXELS = 130
CAPTION_STYLE = "font-size: 0.8em; overflow-wrap: anywhere"


def render_fragment(title: str, *parts: str, notes: Iterable[str] = ()) -> str:
    """Return a block with the text ``title``, the HTML ``parts``, and the text of each of the ``notes``."""
    note_style = "border-left: 3px solid #c77700; padding-left: 0.6em"
    return "\n".join(
        [
            f'<div class="tex2jax_ignore mathjax_ignore"><p><b>{escape(title)}</b></p>',
            *parts,
            *(f'<p style="{note_style}">{escape(note)}</p>' for note in notes),
            "</div>",
        ]
    )


def render_table(header: Iterable[Any], rows: Iterable[Iterable[Any]], caption: str = "") -> str:
    """Return a table of the text of each cell, with its first column aligned left."""

    def render_row(tag: str, cells: Iterable[Any]) -> str:
        return "".join(
            f'<{tag} style="text-align: {"right" if index else "left"}">{escape(str(cell))}</{tag}>'
            for index, cell in enumerate(cells)
        )

    body = "".join(f"<tr>{render_row('td', cells)}</tr>" for cells in rows)
    table = f"<table><thead><tr>{render_row('th', header)}</tr></thead><tbody>{body}</tbody></table>"
    return f"<p>{escape(caption)}</p>{table}" if caption else table


def render_gallery(images: np.ndarray, captions: Sequence[str], title: str) -> str:
    """Return the uint8 ``images`` (image, y, x) on a square-root scale, with row 0 at the bottom."""
    from matplotlib.image import imsave

    figures = []
    for image, caption in zip(images, captions, strict=True):
        imsave(png := io.BytesIO(), np.sqrt(image, dtype=float), cmap="magma", origin="lower", format="png")
        figures.append(
            f'<figure style="margin: 0; width: {THUMBNAIL_PIXELS}px; {CAPTION_STYLE}">'
            f'<img width="{THUMBNAIL_PIXELS}" alt="{escape(caption)}" '
            f'src="data:image/png;base64,{base64.b64encode(png.getvalue()).decode()}">'
            f'<figcaption style="white-space: pre-line">{escape(caption)}</figcaption></figure>'
        )
    gallery = f'<div style="display: flex; flex-wrap: wrap; gap: 0.6em">{"".join(figures)}</div>'
    return f"<p>{escape(title)}</p>{gallery}" if figures else ""
