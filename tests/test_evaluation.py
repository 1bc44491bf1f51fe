import json
from dataclasses import replace

import numpy as np
import pytest
from matplotlib.figure import Figure
from scipy.stats import binomtest
from sklearn.metrics import confusion_matrix, precision_recall_fscore_support

import bnnrg
from examples import fit_tiny_model, make_tiny_splits

MARKUP = "<script>$x$"


@pytest.fixture(name="evaluation")
def evaluate_with_wrong_labels():
    """Five labels are flipped, and the names contain markup."""
    names, test = (MARKUP, "b"), make_tiny_splits().test
    labels = np.where(np.arange(51) < 5, 1 - test.labels, test.labels)
    ids = [f"{MARKUP}{row}" for row in range(51)]
    # The data set has its classes in the opposite order to the posterior.
    data = bnnrg.Dataset(test.images, 1 - labels, names[::-1], ids, MARKUP)
    return bnnrg.evaluate(replace(fit_tiny_model("ivon"), class_names=names), data)


def test_class_scores_match_scikit_learn(evaluation):
    labels, predicted = 1 - evaluation.dataset.labels, evaluation.prediction.labels
    precision, recall, *_ = precision_recall_fscore_support(labels, predicted, average=None)
    result = json.loads(json.dumps(evaluation.to_dict()))
    assert result["confusion_matrix"] == confusion_matrix(labels, predicted).tolist() == [[23, 2], [3, 23]]
    assert list(result["precision"].values()) == pytest.approx(100 * precision)
    assert list(result["recall"].values()) == pytest.approx(100 * recall)
    assert evaluation.recall["b"].interval == pytest.approx(100 * np.array(binomtest(23, 26).proportion_ci()))
    assert sorted(result["misclassified"]) == [f"{MARKUP}{row}" for row in range(5)]
    assert "88.5 (69.8 to 97.6)" in str(evaluation)


def test_scores_of_absent_class_are_undefined():
    result = bnnrg.evaluate(fit_tiny_model("ivon"), make_tiny_splits().test[::2]).to_dict()
    assert result["precision"] == result["recall"] == {"FRI": 100, "FRII": None}


def test_notebook_html_shows_results_and_escapes_text(evaluation):
    posterior = replace(fit_tiny_model("ivon"), warnings=(MARKUP,))
    for result, expected in (
        (evaluation, f">{evaluation['nll']:.3f}<"),
        (evaluation.prediction, f">{evaluation.prediction.entropy[9]:.3f}<"),
        (posterior, "layers_1.kernel"),
    ):
        html = result._repr_html_()
        assert expected in html
        assert "&lt;script&gt;" in html
        assert "<script>" not in html
    assert evaluation._repr_html_().count("<img") == 5


def test_plots_draw_results_on_given_axes(evaluation):
    def draw_plot(name, *arguments):
        ax = Figure().subplots()
        assert getattr(bnnrg.reports, f"plot_{name}")(*arguments, ax=ax) is ax
        return ax

    posterior = replace(fit_tiny_model("ivon"), history={"validation_error": np.array([0.5, 0.25])})
    history_line = draw_plot("history", posterior, "validation_error").lines[0]
    np.testing.assert_array_equal(history_line.get_xydata(), [[1, 50], [2, 25]])
    assert [text.get_text() for text in draw_plot("confusion_matrix", evaluation).texts] == [
        "23",
        "2",
        "3",
        "23",
    ]
    insets = draw_plot("errors", evaluation).child_axes
    np.testing.assert_allclose(
        [inset.images[0].get_array() ** 2 for inset in insets],
        evaluation.dataset.images[evaluation.error_rows],
    )
    probabilities = draw_plot("probabilities", evaluation.prediction, "b").lines[0].get_ydata()
    np.testing.assert_array_equal(probabilities, np.sort(evaluation.prediction.probs[:, 1]))
