"""Assignment of sky positions to the mosaics that contain them, from the FITS headers only."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from scipy.spatial import KDTree

from bnnrg.errors import InputError
from bnnrg.images.cutouts import MosaicBatch
from bnnrg.images.fits import FitsImage, ImageOptions
from bnnrg.images.input_files import InputFile, warn_about_inputs
from bnnrg.images.selection import IMAGE_SUFFIX_PATTERN, find_auxiliary_maps
from bnnrg.images.sphere import Cap, compute_unit_vectors

FOOTPRINT_GRID_SIZE = 9
"""A mosaic's footprint is sampled at this many points along each axis."""


@dataclass(frozen=True)
class MosaicAssignment:
    """The mosaics that contain each position, in compressed sparse row format.

    Row ``i`` lies in the ``files`` at ``mosaic_indices[offsets[i] : offsets[i + 1]]``, which are sorted by
    decreasing distance from the position to the mosaic's edge.
    """

    files: Sequence[InputFile]
    ra: np.ndarray
    dec: np.ndarray
    offsets: np.ndarray
    mosaic_indices: np.ndarray
    read_order: np.ndarray
    """The rows, sorted by preferred mosaic and then by offset in its file."""
    auxiliary_files: Collection[InputFile]
    """The files that are read only for the rows that require them."""

    @property
    def assigned_count(self) -> int:
        """The number of positions that lie in at least one mosaic."""
        return int(np.count_nonzero(np.diff(self.offsets)))

    def create_batch(self, rows: np.ndarray, required_mosaics: np.ndarray | None = None) -> MosaicBatch:
        """Return the batch of ``rows``. A row's non-negative ``required_mosaics`` entry excludes the rest."""
        candidate_files = []
        for row in rows:
            files = [
                self.files[index] for index in self.mosaic_indices[self.offsets[row] : self.offsets[row + 1]]
            ]
            if required_mosaics is None or required_mosaics[row] < 0:
                candidate_files.append([file for file in files if file not in self.auxiliary_files])
            else:
                candidate_files.append([file for file in files if file == self.files[required_mosaics[row]]])
        return MosaicBatch(rows, self.ra[rows], self.dec[rows], candidate_files)


def sort_mosaics(files: Iterable[InputFile]) -> list[InputFile]:
    """Return the distinct ``files`` with the shortest name first, because derived maps add a suffix."""
    return sorted(set(files), key=lambda file: (len(file.path.name), file.path))


def assign_mosaics(
    files: Sequence[InputFile],
    ra: np.ndarray,
    dec: np.ndarray,
    options: ImageOptions,
    *,
    check_grids: bool = True,
) -> MosaicAssignment:
    """Return the mosaics that contain each ICRS position. Of equivalent mosaics, the first is preferred.

    ``check_grids`` warns about mosaics that have the same pixel grid. If one's name extends the other's, it
    is a derived map, and is skipped.
    """
    valid_rows = np.flatnonzero(np.isfinite(ra))
    tree = KDTree(compute_unit_vectors(ra[valid_rows], dec[valid_rows]))
    files_by_footprint: dict[bytes, InputFile] = {}
    matches, derived_files, duplicate_notes = [np.empty((4, 0))], [], []
    for mosaic_index, file in enumerate(files):
        image = FitsImage(file.path, options)
        if (projection := image.projection) is None:
            raise InputError(f"{file.path}: the header has no WCS, which catalogue positions require")
        y, x = np.meshgrid(*(np.linspace(-1, length, FOOTPRINT_GRID_SIZE) for length in image.shape))
        footprint = np.array(projection.convert_to_icrs(y.ravel(), x.ravel()))
        if (original := files_by_footprint.setdefault(footprint.tobytes(), file)) != file:
            if _is_derived(file, original):
                derived_files.append(file)
            else:
                duplicate_notes.append(f"{file.name} has the pixel grid of {original.name}")
        rows = valid_rows[tree.query_ball_point(*Cap.from_positions(*footprint))]
        if len(rows):
            y, x = projection.convert_to_pixels(ra[rows], dec[rows]).T + 0.5
            margins = np.min([y, image.shape[0] - y, x, image.shape[1] - x], 0) * projection.pixel_arcsec
            matches.append(np.stack([rows, np.full(len(rows), mosaic_index), margins, y])[:, margins >= 0])
    if check_grids:
        warn_about_inputs(
            "skipped {}: derived from an image with the same pixel grid; pass one alone to read it",
            [file.name for file in derived_files],
        )
        warn_about_inputs("{}; the former is used only where the latter is blank", duplicate_notes)
    matched_rows, mosaic_indices, margins, y = np.concatenate(matches, 1)
    ranking = np.lexsort((-margins, matched_rows))
    offsets = np.searchsorted(matched_rows[ranking], np.arange(len(ra) + 1))
    # Index -1 selects the appended sentinel, which sorts unassigned rows last.
    best_matches = np.where(np.diff(offsets) > 0, np.r_[ranking, -1][offsets[:-1]], -1)
    read_order = np.lexsort((np.r_[y, 0][best_matches], np.r_[mosaic_indices, len(files)][best_matches]))
    auxiliary_files = find_auxiliary_maps(files, are_mosaics=True).union(derived_files)
    return MosaicAssignment(
        files, ra, dec, offsets, mosaic_indices[ranking].astype(int), read_order, auxiliary_files
    )


def _is_derived(file: InputFile, original: InputFile) -> bool:
    """Return whether ``file`` lies beside ``original``, and adds a suffix such as ``.smooth`` to its name."""
    path, stem = str(file.path), IMAGE_SUFFIX_PATTERN.sub("", str(original.path))
    return path.startswith(stem) and path[len(stem)] in "._-" and file.path.parent == original.path.parent
