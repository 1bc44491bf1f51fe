"""A picklable reference to a classifier's posterior, which each worker loads from its file."""

import hashlib
import os
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING

from bnnrg.errors import InputError
from bnnrg.galaxies.posterior import SurveyPosterior
from bnnrg.galaxies.pretrained import PRETRAINED_PATHS, get_posterior_path, load_any_posterior
from bnnrg.images.cutouts import CutoutExtractor
from bnnrg.images.fits import ImageOptions
from bnnrg.storage import PathLike

if TYPE_CHECKING:
    from bnnrg.classifier.posterior import ClassifierPosterior

type AnyPosterior = ClassifierPosterior | SurveyPosterior


@dataclass(frozen=True)
class PosteriorReference:
    """The path or built-in name of a posterior, and the SHA-256 digest of its file."""

    name: str | None
    """None for an object, which only the calling process can use."""
    digest: str
    instance: AnyPosterior | None = None
    """The posterior, if the user passed an object instead of a file."""
    model_reference: str | None = None
    """The ``module:name`` of the user's own model, which each worker imports. Never read it from a file."""
    scheme: str | None = None

    def load_posterior(self) -> AnyPosterior:
        """Return the posterior, which each process loads and verifies once."""
        return self.instance or _load_verified_posterior(
            self.name, self.digest, self.model_reference, self.scheme
        )

    def list_paths(self) -> list[Path]:
        """Return the posterior's file, if it has one."""
        return [] if self.name is None else [get_posterior_path(self.name)]

    def create_extractor(self, options: ImageOptions, keep_raw_pixels: bool = False) -> CutoutExtractor:
        """Return an extractor for stamps of the size and resolution that the posterior was trained on."""
        posterior = self.load_posterior()
        if isinstance(posterior, SurveyPosterior):
            return CutoutExtractor(options=options, keep_raw_pixels=keep_raw_pixels)
        return CutoutExtractor(posterior.model.image_size, posterior.resolution, options, keep_raw_pixels)


def create_posterior_reference(
    posterior: PathLike | AnyPosterior | PosteriorReference, scheme: str | None = None
) -> PosteriorReference:
    """Return a reference to ``posterior``. The digest of an object is that of its file without images."""
    if isinstance(posterior, PosteriorReference):
        return replace(posterior, scheme=scheme or posterior.scheme)
    if isinstance(posterior, str | os.PathLike) and get_posterior_path(posterior).is_file():
        name = str(posterior) if str(posterior) in PRETRAINED_PATHS else str(Path(posterior).resolve())
        return PosteriorReference(name, _compute_digest(get_posterior_path(name)), scheme=scheme)
    with TemporaryDirectory(prefix="bnnrg-") as directory:
        path = Path(directory, "posterior.h5")
        if isinstance(posterior, SurveyPosterior):
            posterior.save(path)
        else:
            from bnnrg.classifier.posterior import ClassifierPosterior

            if not isinstance(posterior, ClassifierPosterior):
                raise InputError(f"{posterior}: no such posterior file, and not a classifier's posterior")
            posterior.save(path, include_data=False)
        return PosteriorReference(
            None, _compute_digest(path), _select_scheme(posterior, scheme), scheme=scheme
        )


def _select_scheme(posterior: AnyPosterior, scheme: str | None) -> AnyPosterior:
    if scheme is None:
        return posterior
    if not isinstance(posterior, SurveyPosterior):
        raise InputError(f"scheme {scheme!r} needs a posterior such as survey; this one has no schemes")
    return posterior.select_scheme(scheme)


@lru_cache(1)
def _load_verified_posterior(
    name: str, expected_digest: str, model_reference: str | None, scheme: str | None
) -> AnyPosterior:
    posterior = _select_scheme(load_any_posterior(name, model_reference), scheme)
    if _compute_digest(get_posterior_path(name)) != expected_digest:
        raise InputError(f"{name} changed during the run: its SHA-256 is no longer {expected_digest}")
    return posterior


def _compute_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
