"""The posteriors that are distributed with the package, and their names on the command line."""

from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, overload

from bnnrg.errors import get_option
from bnnrg.galaxies.posterior import SurveyPosterior
from bnnrg.galaxies.serialization import is_survey_file
from bnnrg.storage import PathLike

if TYPE_CHECKING:
    from bnnrg.classifier.posterior import ClassifierPosterior

PRETRAINED_NAME = "pretrained"
SURVEY_NAME = "survey"
PRETRAINED_PATHS = {
    PRETRAINED_NAME: Path(__file__).parents[1] / "classifier" / "pretrained.h5",
    SURVEY_NAME: Path(__file__).with_name("survey.h5"),
}


@overload
def pretrained(name: Literal["survey"]) -> SurveyPosterior: ...
@overload
def pretrained(name: Literal["pretrained"] = ...) -> ClassifierPosterior: ...
def pretrained(name: str = PRETRAINED_NAME) -> Any:
    """Load a posterior that comes with the package. It needs no download.

    Parameters
    ----------
    name
        ``"survey"`` finds and classifies galaxies on any survey. The default, ``"pretrained"``, is a fit to
        MiraBest's training galaxies, which classifies FIRST stamps that are centred on their hosts.

    Returns
    -------
    SurveyPosterior or ClassifierPosterior
        The posterior.
    """
    return load_any_posterior(get_option("pretrained posterior", name, PRETRAINED_PATHS))


def get_posterior_path(name: PathLike) -> Path:
    """Return the file that ``name`` stands for on the command line: a pretrained one, or that path."""
    return PRETRAINED_PATHS.get(str(name), Path(name))


def load_any_posterior(
    name: PathLike, model_reference: str | None = None
) -> SurveyPosterior | ClassifierPosterior:
    """Return the posterior that ``name`` stands for on the command line.

    ``model_reference`` is the user's ``module:name``, which is imported if the file can't describe its model.
    """
    if is_survey_file(path := get_posterior_path(name)):
        return SurveyPosterior.from_file(path)
    from bnnrg.classifier.loading import load_classifier

    return load_classifier(path, model_reference)
