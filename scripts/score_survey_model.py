"""Print the survey model's scores, as docs/survey-model.md reports them.

    python scripts/score_survey_model.py DATA_DIRECTORY [--posterior FILE] [--parts NAME ...]

A FIRST galaxy is always scored by the one member of the ensemble that was fitted without it.
"""

import argparse
from pathlib import Path

from bnnrg.galaxies.posterior import SurveyPosterior
from bnnrg.galaxies.pretrained import get_posterior_path
from survey_model import first_scores, other_scores
from survey_model.catalogues import read_first_cutouts

FIRST_PARTS = {
    "components": first_scores.score_components,
    "hosts": first_scores.score_hosts,
    "griese": first_scores.score_griese,
    "beam": first_scores.score_wider_beam,
}
OTHER_PARTS = {
    "points": other_scores.score_point_sources,
    "radiogalaxynet": other_scores.score_radiogalaxynet,
    "vlass": other_scores.score_vlass_epochs,
    "lotss": other_scores.score_lotss,
    "test": other_scores.score_mirabest_test,
}


def main() -> None:
    """Print the parts that the command line selects."""
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("data_directory", type=Path)
    parser.add_argument("--posterior", default="survey")
    parser.add_argument(
        "--parts", nargs="+", choices=FIRST_PARTS | OTHER_PARTS, default=FIRST_PARTS | OTHER_PARTS
    )
    options = parser.parse_args()
    posterior = SurveyPosterior.from_file(get_posterior_path(options.posterior))
    cutouts = read_first_cutouts(options.data_directory) if FIRST_PARTS.keys() & options.parts else []
    for part in options.parts:
        if part in FIRST_PARTS:
            FIRST_PARTS[part](posterior, cutouts, options.data_directory)
        else:
            OTHER_PARTS[part](posterior, options.data_directory)


if __name__ == "__main__":
    main()
