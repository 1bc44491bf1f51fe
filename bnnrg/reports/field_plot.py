"""A picture of a radio image, with its galaxies outlined and named."""

from contextlib import closing
from pathlib import Path

import numpy as np
from astropy.table import Table
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.colors import AsinhNorm
from matplotlib.patches import FancyBboxPatch

from bnnrg.catalogues.columns import convert_to_strings, get_column
from bnnrg.errors import InputError
from bnnrg.images.fits import FitsImage, ImageOptions
from bnnrg.images.memory import Images, open_image_paths
from bnnrg.images.preprocessing import estimate_sky
from bnnrg.reports.style import get_axes
from bnnrg.survey.galaxy_rows import read_floats, read_galaxy_rows
from bnnrg.survey.grades import SIDELOBE, SMALL

MAX_SHOWN_SIDE, MAX_LABEL_COUNT = 2048, 60
MINOR_COLOUR = "0.75"


def plot_galaxies(
    image: Images, table: Table, ax: Axes | None = None, *, hdu: int | None = None, plane: int | None = None
) -> Axes:
    """Plot an image, with a box around each galaxy and a cross at its likely host.

    The brightest galaxies that are resolved are labelled with their name, class and its probability.

    Parameters
    ----------
    image
        One image, in any form that :func:`bnnrg.find_galaxies` takes.
    table
        The result of :func:`bnnrg.find_galaxies` or :func:`bnnrg.classify`, or a subset of its rows.
    ax
        The axes to draw on, whose coordinates become the image's pixels; by default those of a new figure.
    hdu, plane
        The extension of the file, and the plane of a cube.

    Returns
    -------
    matplotlib.axes.Axes
        The axes.
    """
    with open_image_paths(image) as paths:
        if len(paths) != 1:
            raise InputError(f"image must be one image, not {len(paths)}")
        with closing(FitsImage(paths[0], ImageOptions(hdu=hdu, plane=plane, pixel_arcsec=1.0))) as source:
            (height, width), step = source.shape, -(-max(source.shape) // MAX_SHOWN_SIDE)
            rows = (source[row : row + 1, 0:width][0, ::step] for row in range(0, height, step))
            values = np.array([row.astype(np.float32) for row in rows])
    background, noise = estimate_sky(values)
    ax, extent = get_axes(ax), np.array([0, values.shape[1], 0, len(values)]) * step - step / 2
    norm = AsinhNorm(3, vmin=-1, vmax=100)  # type: ignore[call-arg]
    ax.imshow((values - background) / (noise or 1), "magma", norm, origin="lower", extent=tuple(extent))
    ax.set(xlabel="x (pixels)", ylabel="y (pixels)", autoscale_on=False)
    ax.grid(False)

    galaxies, names = read_galaxy_rows(table), np.array(convert_to_strings(get_column(table, "bnn_image")))
    is_shown = np.full(len(galaxies.rows), True)
    if len(set(names[galaxies.rows])) > 1:
        is_shown = np.array([paths[0].match(str(Path(name))) for name in names[galaxies.rows]])
    table, probabilities = table[galaxies.rows[is_shown]], galaxies.probabilities[is_shown]
    is_major = ~np.isin(convert_to_strings(get_column(table, "bnn_grade")), [SMALL, SIDELOBE])
    fluxes = np.nan_to_num(read_floats(table, "bnn_flux"))
    labelled = set(np.lexsort((-fluxes, ~is_major))[: min(MAX_LABEL_COUNT, is_major.sum())].tolist())
    palette = [colormaps["Set2"](index) for index in (0, 5, 2, 3, 4, 1, 6)]
    padding = max(height, width) / 150
    for index, row in enumerate(table):
        left, right, bottom, top = (int(row[f"bnn_{key}"]) for key in ("x_min", "x_max", "y_min", "y_max"))
        colour = palette[probabilities[index].argmax() % len(palette)] if is_major[index] else MINOR_COLOUR
        box = FancyBboxPatch((left, bottom), right - left, top - bottom, f"round,pad={padding}", fill=False)
        box.set(edgecolor=colour, linewidth=1.2 if is_major[index] else 0.5)
        ax.add_patch(box)
        if index in labelled:
            label = f"{row['bnn_name']}\n{row['bnn_class']} {probabilities[index].max():.0%}"
            x, y = (left + right) / 2, top + 1.5 * padding
            ax.text(
                x, y, label, color=colour, size=7, ha="center", va="bottom", clip_on=True, parse_math=False
            )
    if source.projection is not None and is_major.any():
        prefix = "bnn_host_" if "bnn_host_ra" in table.colnames else "bnn_"
        hosts = source.projection.convert_to_pixels(
            *(read_floats(table, prefix + key) for key in ("ra", "dec"))
        )
        ax.plot(*hosts[is_major, ::-1].T, "+", color="cyan", markersize=5, markeredgewidth=0.8)
    return ax
