"""Rebuild the posterior that ``bnnrg.pretrained("survey")`` loads. An interrupted run resumes.

    python scripts/train_survey_model.py DATA_DIRECTORY --out bnnrg/galaxies/survey.h5

docs/survey-model.md lists the files that DATA_DIRECTORY must hold.
"""

import argparse
import hashlib
from dataclasses import replace
from functools import partial
from pathlib import Path

from bnnrg.storage import open_work_directory
from survey_model import assembly, training


def train_model(data_directory: Path, stages: training.Stages, output_path: Path) -> None:
    """Run every stage that ``stages`` does not hold yet, and save the posterior."""
    cutouts = stages.run_stage("cutouts", lambda: training.read_cutouts(data_directory))
    fields = stages.run_stage(
        "fields", lambda: training.build_training_fields(cutouts, ["MiraBest", "RadioGalaxyNET"], 0)
    )
    diffuse_fields = stages.run_stage("diffuse-fields", lambda: training.build_diffuse_fields(cutouts))
    pair_weights = training.fit_association(stages, fields + diffuse_fields)
    fields += stages.run_stage("class-fields", lambda: training.build_class_fields(cutouts, pair_weights))
    rows = stages.run_stage("galaxy-rows", lambda: training.collect_galaxy_rows(fields, pair_weights))
    fit_member = partial(training.fit_member, training.build_galaxy_model(), rows, **training.GALAXY_SETTINGS)
    posterior = assembly.build_posterior(
        pair_weights, training.fit_ensemble(stages, "galaxies", fit_member), rows
    )
    posterior = assembly.calibrate_shift(assembly.add_validation_sets(posterior, cutouts), cutouts)
    replace(posterior, used_galaxies=assembly.record_used_galaxies(cutouts)).save(output_path)


def main() -> None:
    """Train the model in a work directory beside the output file."""
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("data_directory", type=Path)
    parser.add_argument("--out", type=Path, required=True)
    options = parser.parse_args()
    sources = sorted(Path(training.__file__).parent.glob("*.py"))
    fingerprint = hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()[:16]
    with open_work_directory(options.out, "checkpoint", fingerprint) as directory:
        train_model(options.data_directory, training.Stages(directory), options.out)


if __name__ == "__main__":
    main()
