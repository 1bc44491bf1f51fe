"""Simulated FITS images of galaxies made of circular Gaussians, rendered exactly on any pixel grid."""

from functools import cache

import numpy as np
from astropy import units
from astropy.coordinates import SkyCoord
from astropy.io import fits
from astropy.table import MaskedColumn, Table
from astropy.wcs import WCS

from bnnrg.catalogues.columns import convert_to_strings
from bnnrg.images.cutouts import CutoutExtractor
from bnnrg.images.preprocessing import FWHM_PER_SIGMA, preprocess
from bnnrg.survey.sources import open_sources

RA, DEC = 150.0, 30.0
ASYMMETRIC = [(0, 0, 0, 0.4), (20, 31, 2, 1.0), (-14, -40, 5, 0.3)]
"""Components as (arcsec north, arcsec east, sigma, peak), with no rotational or mirror symmetry."""
DOUBLE = [(10, 20, 1, 1.0), (-10, -20, 1, 0.9)]
JETS = [(0, offset, abs(offset) / 6, np.exp(-abs(offset) / 20)) for offset in range(-40, 41, 4)]
POINT = [(0, 0, 0, 1.0)]
SURVEY_NAMES = ["<b>", "=1+1", "007", "Cen Å", "=1+1", "outside", "nan_ra", "masked"]
SURVEY_CLASSES = ["FRII", "FRI", "FRII", "FRI"]
FRAMES = {"ELON": "barycentricmeanecliptic", "SLON": "supergalactic"}
"""The frames of the axis types that astropy does not identify."""
FAST_OPTIONS = {"draws": 8, "progress": False}
STAMP_OPTIONS = FAST_OPTIONS | {"posterior": "pretrained"}


def make_header(
    shape=(320, 360), pixel_arcsec=1.8, centre=(RA, DEC), projection="TAN", axes=("RA--", "DEC-"), **cards
):
    """Return a WCS header. ``cards`` override the defaults, and a value of None removes a card."""
    defaults = {}
    for axis, sign in (0, -1), (1, 1):
        defaults |= {
            f"CTYPE{axis + 1}": f"{axes[axis]}-{projection}",
            f"CRVAL{axis + 1}": centre[axis],
            f"CRPIX{axis + 1}": (shape[1 - axis] + 1) / 2,
            f"CDELT{axis + 1}": sign * pixel_arcsec / 3600,
        }
    return fits.Header({key: value for key, value in (defaults | cards).items() if value is not None})


def render_image(header, shape=(320, 360), sources=((RA, DEC, ASYMMETRIC),), beam=(5.4, 5.4, 0), noise=0.002):
    """Return the pixels of ``sources``, each (ra, dec, components), convolved with ``beam``, plus noise."""
    y, x = np.indices(shape)
    wcs = WCS(header).celestial
    if frame := FRAMES.get(header["CTYPE1"][:4]):
        coordinates = SkyCoord(*wcs.pixel_to_world_values(x, y), unit="deg", frame=frame)
    else:
        coordinates = wcs.pixel_to_world(x, y)
    coordinates = SkyCoord(coordinates.icrs.frame)
    values = np.random.default_rng(0).normal(0, noise, shape)
    cos, sin = np.cos(np.radians(beam[2])), np.sin(np.radians(beam[2]))
    for ra, dec, components in sources:
        east, north = (
            angle.arcsec for angle in SkyCoord(ra, dec, unit="deg").spherical_offsets_to(coordinates)
        )
        for north_offset, east_offset, sigma, peak in components:
            major_variance, minor_variance = (sigma**2 + (fwhm / FWHM_PER_SIGMA) ** 2 for fwhm in beam[:2])
            major_offsets = cos * (north - north_offset) + sin * (east - east_offset)
            minor_offsets = cos * (east - east_offset) - sin * (north - north_offset)
            amplitude = (
                peak * (sigma**2 + (5.4 / FWHM_PER_SIGMA) ** 2) / np.sqrt(major_variance * minor_variance)
            )
            values += amplitude * np.exp(
                -(major_offsets**2 / major_variance + minor_offsets**2 / minor_variance) / 2
            )
    return values.astype(np.float32)


@cache
def get_reference_image():
    """Return the asymmetric galaxy on the default grid. Callers must not modify it."""
    return render_image(make_header())


def get_reference_stamp():
    """Return the stamp of the reference image, by MiraBest's preprocessing of its central cutout."""
    return preprocess(get_reference_image()[10:310, 30:330])


def assert_matches_reference(stamp):
    """Assert that ``stamp`` is within 8 of the reference. A shift of 0.1 pixels gives a difference of 12."""
    assert np.abs(stamp.pixels.astype(int) - get_reference_stamp()).max() <= 8


def assert_tables_equal(actual, expected):
    """Assert that two tables have the same columns, with the same values as text."""
    assert actual.colnames == expected.colnames
    for name in actual.colnames:
        assert convert_to_strings(actual[name]) == convert_to_strings(expected[name]), name


def write_image(path, values, header=None, **cards):
    """Write a FITS image with ``header`` and the additional ``cards``, and return ``path``."""
    hdu = fits.PrimaryHDU(values, make_header() if header is None else header)
    hdu.header.update(cards)
    hdu.writeto(path, overwrite=True)
    return path


def make_catalogue(*positions, **columns):
    """Return a table of ``positions``, by default the centre of the reference image, and ``columns``."""
    ra, dec = np.transpose(positions or [(RA, DEC)])
    return Table({"RA": ra * units.deg, "DEC": dec * units.deg, **columns})


def extract_stamps(images, table=None, **options):
    """Return the stamp of every source, at the default size and resolution."""
    sources = open_sources(images, table, **options)
    batch = sources.create_batch(np.arange(len(sources.table)))
    return list(batch.extract_stamps(CutoutExtractor(options=sources.options)))


@cache
def _render_mosaic():
    shape, galaxies = (320, 1100), (DOUBLE, JETS, DOUBLE, JETS, POINT)
    header = make_header(shape, BMAJ=0.0015, BMIN=0.0015)
    ra, dec = WCS(header).pixel_to_world_values(np.arange(5) * 200 + 150.5, np.full(5, 159.5))
    values = render_image(header, shape, list(zip(ra, dec, galaxies, strict=True)), noise=0.02)
    return values, header, list(zip(ra, dec, strict=True))


def write_field(directory):
    """Write a mosaic of four galaxies and a point source, and return its path and their positions."""
    values, header, positions = _render_mosaic()
    return write_image(directory / "mosaic.fits", values, header), positions


def write_survey(directory):
    """Write the mosaic, and a catalogue of its five sources and three invalid rows; return both paths."""
    mosaic_path, positions = write_field(directory)
    invalid_positions = (RA + 180, -DEC), (np.nan, DEC), (RA, DEC)
    table = make_catalogue(*positions, *invalid_positions, name=SURVEY_NAMES, id=2**62 + np.arange(8))
    table["RA"] = MaskedColumn(table["RA"], mask=np.arange(8) == 7)
    table.write(catalogue_path := directory / "sources.ecsv")
    return mosaic_path, catalogue_path
