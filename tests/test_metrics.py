import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.special import logsumexp, softmax
from scipy.stats import entropy
from sklearn import metrics as sklearn_metrics

from bnnrg import metrics


def compute_binary_entropy(probability):
    return entropy([probability, 1 - probability], base=2)


@pytest.mark.parametrize("class_count", [2, 5])
@settings(max_examples=10, deadline=None, derandomize=True, database=None)
@given(seed=st.integers(0, 2**31))
def test_metrics_match_scikit_learn_and_scipy(class_count, seed):
    rng = np.random.default_rng(seed)
    logits, labels = rng.normal(0, 2, (9, 40, class_count)), rng.permutation(40) % class_count
    probs = softmax(logits, -1).mean(0)
    for metric, arguments, expected in [
        (metrics.error, (probs, labels), sklearn_metrics.zero_one_loss(labels, probs.argmax(1))),
        (metrics.nll, (probs, labels), sklearn_metrics.log_loss(labels, probs)),
        (
            metrics.brier,
            (probs, labels),
            sklearn_metrics.brier_score_loss(labels, probs, scale_by_half=False),
        ),
        (metrics.predictive_probs, (logits,), probs),
        (metrics.predictive_entropy, (logits,), entropy(probs, axis=1)),
        (metrics.mutual_information, (logits,), entropy(softmax(logits, -1), probs, axis=2).mean(0)),
        (metrics.energy, (logits,), -logsumexp(logits, -1).mean(0)),
    ]:
        np.testing.assert_allclose(jax.jit(metric)(*arguments), expected, atol=1e-5)

    tied_scores = rng.integers(0, 6, 40)
    expected = sklearn_metrics.roc_auc_score(np.arange(40) >= 15, tied_scores)
    assert jax.jit(metrics.auroc)(tied_scores[:15], tied_scores[15:]) == pytest.approx(expected, abs=1e-6)


def test_ece_matches_closed_form():
    probs = np.array([[0.95, 0.05], [0.07, 0.93], [0.65, 0.35], [0.0, 1.0]])
    # The last bin contains three sources, of which two are classified correctly.
    expected = 3 / 4 * abs(0.96 - 2 / 3) + 1 / 4 * abs(0.65 - 1)
    assert jax.jit(metrics.ece)(probs, np.array([0, 0, 0, 1])) == pytest.approx(expected, abs=1e-6)


def test_uce_matches_closed_form_for_both_versions():
    # Source 0: 36 draws are trimmed from each tail, and 32 of the 128 central draws are incorrect.
    source_0_probs = np.random.default_rng(0).permutation(
        np.repeat([0.01, 0.4, 0.8, 0.999], [36, 32, 96, 36])
    )
    class_0_probs = np.stack([source_0_probs, np.full(200, 0.99), np.full(200, 0.005)], 1)
    logits, labels = np.log(np.stack([class_0_probs, 1 - class_0_probs], -1)), np.array([0, 0, 0])
    highest, middle, lowest = map(compute_binary_entropy, (0.7, 0.99, 0.005))

    expected = abs(highest - 2 * 0.25) / 3 + abs((middle + lowest) / 2 - 2 * 0.5) * 2 / 3
    assert jax.jit(metrics.uce)(logits, labels) == pytest.approx(expected, abs=1e-5)
    scaled_middle = (middle - lowest) / (highest - lowest)
    expected = abs(1 - 0.25) / 3 + abs(scaled_middle / 2 - 0.5) * 2 / 3
    assert metrics.uce(logits, labels, version="equation") == pytest.approx(expected, abs=1e-5)


def test_uce_matches_closed_form_for_three_classes():
    logits = np.log(np.full((10, 1, 3), [0.5, 0.3, 0.2]))
    expected = abs(entropy([0.5, 0.3, 0.2]) / np.log(3) - 3 / 2)
    assert jax.jit(metrics.uce)(logits, np.array([2])) == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("minimum_logit", [-1e4, -np.inf])
def test_metrics_are_finite_for_probabilities_of_0_and_1(minimum_logit):
    logits, labels = np.tile([0, minimum_logit], (5, 2, 1)), np.array([0, 1])
    probs = metrics.predictive_probs(logits)
    assert metrics.nll(probs, labels) == pytest.approx(87.34 / 2, abs=0.01)
    assert (metrics.brier(probs, labels), metrics.ece(probs, labels)) == (1, 0.5)
    # An uncertainty of exactly 0 is assigned to the first bin.
    assert metrics.uce(logits, labels) == 1
    assert metrics.uce(logits, labels, version="equation") == 0.5
    for metric in metrics.predictive_entropy, metrics.mutual_information, metrics.energy:
        np.testing.assert_array_equal(metric(logits), 0)
