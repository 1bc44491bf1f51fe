"""Opens a classifier's posterior, with the user's own model if it needs one."""

from bnnrg.classifier.posterior import ClassifierPosterior
from bnnrg.classifier.recipes import DROPOUT_RATE
from bnnrg.classifier.references import import_classifier
from bnnrg.posterior.serialization import read_posterior_file
from bnnrg.storage import PathLike


def load_classifier(path: PathLike, model_reference: str | None = None) -> ClassifierPosterior:
    """Return the classifier's posterior in the file ``path``.

    ``model_reference`` is the user's ``module:name``, which is imported if the file can't describe its model.
    """
    model = None
    with read_posterior_file(path) as (_, description):
        preprocessing = description.preprocessing
    if model_reference is not None and description.model is None and preprocessing is not None:
        dropout = DROPOUT_RATE if description.method == "dropout" else 0.0
        model = import_classifier(
            model_reference, len(description.class_names), preprocessing["image_size"], dropout
        )
    return ClassifierPosterior.from_file(path, model)
