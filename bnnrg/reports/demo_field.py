"""The demo's field: a simulated image, and a picture of the galaxies that are found in it."""

from pathlib import Path

from astropy.table import Table
from matplotlib.figure import Figure

from bnnrg.datasets import Dataset
from bnnrg.reports.field_plot import plot_galaxies
from bnnrg.reports.pages import SIGNATURE, check_generated, render_png
from bnnrg.storage import protect_output, write_atomically
from bnnrg.survey.galaxy_catalogue import find_galaxies
from bnnrg.survey.simulated_field import simulate_field

ROW_COUNT, COLUMN_COUNT, POINT_COUNT = 3, 6, 25


def write_demo_field(image_path: Path, picture_path: Path, galaxies: Dataset) -> Table:
    """Write a FITS image of some of ``galaxies`` in simulated noise, and its picture. Return its table."""
    count = ROW_COUNT * COLUMN_COUNT
    hdu = simulate_field(galaxies.images[:: len(galaxies) // count][:count], COLUMN_COUNT, POINT_COUNT)
    hdu.header["ORIGIN"] = SIGNATURE
    with (
        protect_output(image_path, True, check_content=check_generated),
        protect_output(picture_path, True, check_content=check_generated),
    ):
        with write_atomically(image_path) as path:
            hdu.writeto(path, overwrite=True)
        table, figure = find_galaxies(image_path, progress=False), Figure((10, 5.8), layout="constrained")
        ax = plot_galaxies(image_path, table, figure.add_subplot())
        ax.set_axis_off()
        ax.set_title(
            f"A simulated field: point sources and images from {galaxies.name}, added to noise", size=10
        )
        with write_atomically(picture_path) as path:
            path.write_bytes(render_png(figure))
    return table
