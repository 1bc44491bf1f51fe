"""Labelled cutouts of three public catalogues, as signal-to-noise ratios at three pixels to the beam."""

import io
import json
import zipfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import h5py
import numpy as np
from astropy.io import fits
from PIL import Image, ImageDraw
from scipy import ndimage
from scipy.spatial import KDTree

from bnnrg.datasets import mirabest
from bnnrg.datasets.identity import label_components
from bnnrg.datasets.mirabest_archive import POSITION_PATTERN, SUBSETS
from bnnrg.detection.islands import ISLAND_THRESHOLD
from bnnrg.detection.noise_map import compute_snr_image
from bnnrg.galaxies.stamps import convert_clipped_pixels
from bnnrg.images.preprocessing import BEAM_ARCSEC, FWHM_PER_SIGMA
from bnnrg.images.sphere import compute_unit_vectors

BEAM_PIXELS, ASKAP_BEAM_PIXELS = 3.0, 6.0
BEAM_TRANSFORM = np.eye(2) / BEAM_PIXELS
FOLD_COUNT = 5
ALWAYS_TRAINED, NEVER_TRAINED = -1, -2
"""In place of a fold: RadioGalaxyNET's fields overlap, so it keeps its own split."""
SCHEMES = {"default": ("FRI", "FRII", "compact"), "radiogalaxynet": ("FRI", "FRII", "FRX", "R", "compact")}
EXTENDED = {"default": ("FRI", "FRII"), "radiogalaxynet": ("FRI", "FRII", "FRX", "R")}
COMPACT = dict.fromkeys(SCHEMES, ("compact",))
DUPLICATE_ARCSEC, FIELD_RADIUS_ARCSEC = 60.0, 400.0
OPTICAL_CATALOGUES = "Capetti2017a", "Capetti2017b", "Baldi2018"
"""Those of Griese et al.'s sources whose positions are of optical galaxies."""
MIRABEST_BENDS = {"100": 0, "102": 1, "104": 1}
"""Wide-angle tails and head-tail galaxies are bent, and so are many of the other FRIs."""
CONNECTIVITY = np.ones((3, 3))


@dataclass(frozen=True)
class Label:
    """What a catalogue says about one galaxy."""

    catalogue: str
    classes: Mapping[str, tuple[str, ...]]
    """By scheme, the classes that it may have. A scheme that is left out allows any."""
    bent: int = 0
    """1 for bent, -1 for straight, 0 for not known."""
    host: tuple[float, float] = (np.nan, np.nan)
    """The row and column."""
    size: float = 0.0
    """In beams, if known."""


@dataclass(frozen=True, eq=False)
class Cutout:
    """An image with its labelled galaxies."""

    name: str
    snr: np.ndarray
    is_clipped: bool
    labels: list[Label]
    owners: np.ndarray | None
    """For each pixel, 1 + the index of its galaxy in ``labels``, or 0. None if the extent is not known."""
    fold: int
    position: tuple[float, float] = (np.nan, np.nan)
    """Right ascension and declination of the centre, in degrees."""

    @property
    def catalogue(self) -> str:
        return self.labels[0].catalogue


def assign_folds(positions: np.ndarray) -> np.ndarray:
    """Return a random fold for each sky position. Those whose cutouts overlap share one."""

    tree = KDTree(compute_unit_vectors(*positions.T))
    pairs = tree.query_pairs(np.radians(FIELD_RADIUS_ARCSEC / 3600), output_type="ndarray")
    groups = label_components(pairs.T, len(positions))
    return np.random.default_rng(0).permutation(groups.max() + 1)[groups] % FOLD_COUNT


def list_mirabest_paths(data_directory: Path) -> list[Path]:
    """Return the raw FIRST cutouts of MiraBest's confident training galaxies."""
    return sorted((data_directory / "first_training").iterdir())


def read_first_cutouts(data_directory: Path) -> list[Cutout]:
    """Return MiraBest's training galaxies, and those of Griese et al. that are not in MiraBest."""
    paths = list_mirabest_paths(data_directory)
    positions = np.array([POSITION_PATTERN.findall(path.name)[0] for path in paths], float)
    griese = list(_read_griese_images(data_directory))
    folds = assign_folds(np.concatenate([positions, [position for *_, position in griese]]))
    cutouts = []
    for path, position, fold in zip(paths, positions, folds, strict=False):
        snr = np.nan_to_num(compute_snr_image(fits.getdata(path).astype(np.float32), BEAM_TRANSFORM))
        code, centre = path.name[:3], (np.array(snr.shape) - 1) / 2
        size = float(path.name.split("_")[-1][:7]) / BEAM_ARCSEC
        classes = EXTENDED | {"default": (SCHEMES["default"][int(code[0]) - 1],)}
        label = Label("MiraBest", classes, MIRABEST_BENDS.get(code, -1), tuple(centre), size)
        owners = _select_islands_near_centre(snr, compute_member_radius(size) * BEAM_PIXELS)
        cutouts.append(
            Cutout(path.name, snr.astype(np.float16), False, [label], owners, fold, tuple(position))
        )
    for (name, snr, label, position), fold in zip(griese, folds[len(paths) :], strict=True):
        cutouts.append(Cutout(name, snr, True, [label], None, fold, position))
    return cutouts


def compute_member_radius(size: float) -> float:
    """Return the distance from the host, in beams, within which emission is part of a galaxy of ``size``."""
    return max(0.62 * size, 1.5)


def _select_islands_near_centre(snr: np.ndarray, radius: float) -> np.ndarray:
    """Return a mask of the emission that reaches within ``radius`` pixels of the centre."""
    distances = np.hypot(*(np.indices(snr.shape) - (np.array(snr.shape)[:, None, None] - 1) / 2))
    islands = ndimage.label(snr > ISLAND_THRESHOLD, CONNECTIVITY)[0]
    is_near = (islands > 0) & np.isin(islands, islands[distances < radius])
    return (ndimage.binary_dilation(is_near, iterations=2) | (distances < radius)).astype(np.int8)


def _read_griese_images(data_directory: Path) -> Iterator[tuple[str, np.ndarray, Label, tuple[float, float]]]:
    splits = [mirabest(subset=subset) for subset in SUBSETS]
    training_tree, test_tree = (
        KDTree(
            compute_unit_vectors(*np.concatenate([getattr(s, p).positions for s in splits for p in parts]).T)
        )
        for parts in (("train", "validation"), ("test",))
    )
    with zipfile.ZipFile(data_directory / "galaxy_data_crossvalid_0_h5.zip") as archive:
        content = io.BytesIO(archive.read(archive.namelist()[0]))
    with h5py.File(content) as file:
        for name, group in file.items():
            image, code = group["Img"], int(group["Label_literature"][()])
            position = float(image.attrs["RA"]), float(image.attrs["DEC"])
            training_arcsec, test_arcsec = (
                3600 * np.degrees(tree.query(compute_unit_vectors(*np.array(position)))[0])
                for tree in (training_tree, test_tree)
            )
            # No test galaxy may appear anywhere in a training image.
            if training_arcsec < DUPLICATE_ARCSEC or test_arcsec < FIELD_RADIUS_ARCSEC:
                continue
            pixels = image[()].astype(np.float32)
            classes = (
                COMPACT
                if code == 2
                else EXTENDED
                if code == 3
                else EXTENDED | {"default": (("FRI", "FRII")[code],)}
            )
            host = (149.5, 149.5) if image.attrs["Source"] in OPTICAL_CATALOGUES else (np.nan, np.nan)
            label = Label("Griese", classes, 1 if code == 3 else -1, host)
            yield name, convert_clipped_pixels(pixels).astype(np.float16), label, position


def read_radiogalaxynet_fields(
    data_directory: Path, split: str
) -> Iterator[tuple[dict, np.ndarray, list[dict]]]:
    """Yield each field's COCO record, its approximate signal-to-noise ratios, and its annotations."""
    directory = data_directory / "RadioGalaxyNET"
    coco = json.loads((directory / "annotations" / f"{split}.json").read_text())
    for record in coco["images"]:
        pixels = np.asarray(Image.open(directory / split / record["file_name"]), np.float32)
        annotations = [item for item in coco["annotations"] if item["image_id"] == record["id"]]
        yield record, _undo_log_stretch((256 * pixels[..., 2] + pixels[..., 1]) / 65535), annotations


def _undo_log_stretch(scaled: np.ndarray) -> np.ndarray:
    """Each island is logarithmic, from 0 at the threshold to 1 at its peak, whose height is not recorded.

    The logarithm of a point source is a paraboloid of known curvature, so an island's sharpest bright
    feature gives its scale. Its area bounds the height too.
    """
    islands, count = ndimage.label(scaled > 0, CONNECTIVITY)
    beam_variance = (ASKAP_BEAM_PIXELS / FWHM_PER_SIGMA) ** 2
    rows, columns = np.nonzero(scaled[1:-1, 1:-1] > 0.7)
    patches = np.lib.stride_tricks.sliding_window_view(scaled, (3, 3))[rows, columns]
    yy, xx = patches[:, :, 1] @ [1, -2, 1], patches[:, 1] @ [1, -2, 1]
    yx = (patches[:, 0, 0] + patches[:, 2, 2] - patches[:, 0, 2] - patches[:, 2, 0]) / 4
    curvatures = np.full(count + 1, 1e-6)
    sharpest = (np.hypot((yy - xx) / 2, yx) - (yy + xx) / 2) * (patches > 0).all((1, 2))
    np.maximum.at(curvatures, islands[rows + 1, columns + 1], sharpest)
    log_peaks = np.minimum(1 / curvatures, np.bincount(islands.ravel()) / (2 * np.pi)) / beam_variance
    snr = ISLAND_THRESHOLD * np.exp(scaled * log_peaks.clip(max=9).astype(np.float32)[islands])
    return snr * (scaled > 0)


def read_radiogalaxynet_cutouts(data_directory: Path) -> list[Cutout]:
    """Return RadioGalaxyNET's training and validation fields."""
    names, cutouts = {1: "FRII", 2: "FRI", 3: "FRX", 4: "R"}, []
    step = round(ASKAP_BEAM_PIXELS / BEAM_PIXELS)
    for split, fold in ("train", ALWAYS_TRAINED), ("val", NEVER_TRAINED):
        for record, snr, annotations in read_radiogalaxynet_fields(data_directory, split):
            masks, labels = Image.new("L", snr.shape[::-1]), []
            for annotation in annotations:
                name, (x, y, _) = names[annotation["category_id"]], annotation["keypoints"]
                # Its FR classes differ from the default scheme's, which learns only that it is extended.
                classes = ({} if name == "R" else EXTENDED) | {"radiogalaxynet": (name,)}
                size = max(annotation["bbox"][2:]) / ASKAP_BEAM_PIXELS - 1.5
                labels.append(Label("RadioGalaxyNET", classes, 0, (y / step, x / step), size))
                for outline in annotation["segmentation"]:
                    ImageDraw.Draw(masks).polygon(outline, fill=len(labels))
            owners = np.asarray(masks, np.int8)[::step, ::step]
            owners = np.where(owners > 0, owners, ndimage.maximum_filter(owners, 3))
            if labels:
                snr = snr[::step, ::step].astype(np.float16)
                cutouts.append(Cutout(record["file_name"], snr, True, labels, owners, fold))
    return cutouts
