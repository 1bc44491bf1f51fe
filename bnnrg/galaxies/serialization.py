"""The file of a survey posterior: HDF5 with arrays and one JSON description."""

import json
from dataclasses import asdict, dataclass, replace
from typing import Any

import h5py
import numpy as np

from bnnrg import __version__
from bnnrg.classifier.usage import UsedGalaxies
from bnnrg.errors import InputError
from bnnrg.galaxies.ensembles import GaussianEnsemble
from bnnrg.galaxies.networks import FEATURE_COUNT, PAIR_LAYERS, TRUNK_LAYERS, LayerShapes
from bnnrg.galaxies.schemes import Scheme, SchemeProvenance, ValidationSet
from bnnrg.galaxies.shift import OutlierDetector
from bnnrg.galaxies.views import MORPHOLOGY_FEATURES
from bnnrg.posterior.arrays import check_file_format, read_arrays, write_arrays
from bnnrg.storage import PathLike, read_hdf5, write_hdf5

SURVEY_FORMAT, SURVEY_FORMAT_VERSION = "bnnrg survey posterior", 1


@dataclass(frozen=True)
class SchemeDescription:
    name: str
    class_names: list[str]
    class_counts: list[int]
    catalogue_names: list[str]
    """The validation set stores indices into these."""
    provenance: dict[str, Any]


def is_survey_file(path: PathLike) -> bool:
    """Return whether the posterior file ``path`` holds a survey posterior."""
    with read_hdf5(path, "posterior") as file:
        return bool(file.attrs.get("format") == SURVEY_FORMAT)


def write_survey_file(path: PathLike, posterior: Any) -> None:
    """Write a ``SurveyPosterior``."""
    with write_hdf5(path) as file:
        file.attrs.update(
            format=SURVEY_FORMAT, format_version=SURVEY_FORMAT_VERSION, bnnrg_version=__version__
        )
        _write_ensemble(file, "pair_weights", posterior.pair_weights)
        _write_ensemble(file, "trunk", posterior.trunk)
        write_arrays(file, "shift", {"galaxies": posterior.shift.galaxies, "twins": posterior.shift.twins})
        used = posterior.used_galaxies
        write_arrays(file, "used_galaxies", replace(used, signatures=used.signatures.astype(np.float16)))
        schemes = []
        for index, (name, scheme) in enumerate(posterior.scheme_definitions.items()):
            catalogue_names, codes = np.unique(scheme.validation.catalogue_names, return_inverse=True)
            logits, features = (
                a.astype(np.float16) for a in (scheme.validation.logits, scheme.validation.features)
            )
            validation = replace(scheme.validation, logits=logits, features=features, catalogue_names=codes)
            write_arrays(file, f"schemes/{index}/validation", validation)
            _write_ensemble(file, f"schemes/{index}/head", scheme.head)
            if scheme.trunk:
                _write_ensemble(file, f"schemes/{index}/trunk", scheme.trunk)
            counts = list(map(int, scheme.class_counts))
            schemes.append(
                asdict(
                    SchemeDescription(
                        name, scheme.class_names, counts, catalogue_names.tolist(), asdict(scheme.provenance)
                    )
                )
            )
        file.attrs["description"] = json.dumps({"scheme": posterior.scheme, "schemes": schemes})


def read_survey_file(path: PathLike) -> dict[str, Any]:
    """Return the fields of the ``SurveyPosterior`` in a file."""
    with read_hdf5(path, "posterior") as file:
        check_file_format(file, SURVEY_FORMAT, SURVEY_FORMAT_VERSION)
        description, schemes = json.loads(file.attrs["description"]), {}
        for index, values in enumerate(description["schemes"]):
            scheme, group = SchemeDescription(**values), file[f"schemes/{index}"]
            validation = ValidationSet(**read_arrays(group["validation"]))
            schemes[scheme.name] = Scheme(
                tuple(scheme.class_names),
                tuple(scheme.class_counts),
                _read_ensemble(group["head"], {"head": (FEATURE_COUNT, len(scheme.class_names))}),
                replace(
                    validation,
                    logits=validation.logits.astype(np.float32),
                    features=validation.features.astype(np.float32),
                    catalogue_names=np.array(scheme.catalogue_names, str)[validation.catalogue_names],
                ),
                _read_ensemble(group["trunk"], TRUNK_LAYERS) if "trunk" in group else None,
                SchemeProvenance(**scheme.provenance),
            )
        if description["scheme"] not in schemes:
            raise InputError(f"it has no scheme {description['scheme']!r}")
        used = UsedGalaxies(**read_arrays(file["used_galaxies"]))
        return {
            "pair_weights": _read_ensemble(file["pair_weights"], PAIR_LAYERS),
            "trunk": _read_ensemble(file["trunk"], TRUNK_LAYERS),
            "scheme_definitions": schemes,
            "scheme": description["scheme"],
            "shift": OutlierDetector(**read_arrays(file["shift"]), feature_names=MORPHOLOGY_FEATURES),
            "used_galaxies": replace(used, signatures=used.signatures.astype(np.float32)),
        }


def _write_ensemble(file: h5py.File, name: str, ensemble: GaussianEnsemble) -> None:
    write_arrays(file, f"{name}/means", ensemble.means)
    write_arrays(file, f"{name}/scales", ensemble.scales)


def _read_ensemble(group: h5py.Group, layers: LayerShapes) -> GaussianEnsemble:
    ensemble = GaussianEnsemble(read_arrays(group["means"]), read_arrays(group["scales"]))
    for name, shape in layers.items():
        for site, expected in (f"{name}.kernel", shape), (f"{name}.bias", shape[1:]):
            if (actual := ensemble.means[site].shape) != (ensemble.member_count, *expected):
                raise InputError(f"{site} has the shape {actual[1:]}, not {expected}")
    return ensemble
