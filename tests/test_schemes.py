"""A user's classes, fitted as a new scheme of the survey posterior."""

import json
from dataclasses import replace

import numpy as np
import pytest

import bnnrg
from bnnrg import scheme_fitting
from bnnrg.galaxies.ensembles import GaussianEnsemble
from examples import write_set


def label_by_morphology(count, seed=0):
    data = bnnrg.datasets.simulate(count, seed=seed)
    return bnnrg.Dataset(data.images, 1 - data.labels, ("lobes", "jets"))


@pytest.mark.optimised
def test_command_adds_scheme_and_retains_others(run_command, tmp_path):
    data, path = label_by_morphology(30), tmp_path / "mine.h5"
    set_path = write_set(tmp_path / "shapes.h5", data.images, labels=data.labels)
    status, output, _ = run_command("fit", "--data", set_path, "--start", "survey", "--out", path)
    assert (status, "cross-validation" in output) == (0, True)

    posterior, survey, test = bnnrg.load(path), bnnrg.pretrained("survey"), label_by_morphology(60, seed=1)
    assert (posterior.scheme, list(posterior.schemes)) == ("shapes", [*survey.schemes, "shapes"])
    assert np.mean(posterior.predict(test).labels == test.labels) > 0.85
    for name in survey.schemes:
        actual, expected = (p.select_scheme(name).predict(test[:4]).logits for p in (posterior, survey))
        np.testing.assert_array_equal(actual, expected)

    scores = json.loads(run_command("evaluate", path, "--data", set_path, "--json")[1])
    held_out = posterior.conformal.probs
    assert (scores["sources"], scores["nll"]) == (30, pytest.approx(-np.log(held_out).mean(), rel=1e-3))


@pytest.mark.optimised
def test_cross_validation_of_random_labels_is_no_better_than_chance(monkeypatch):
    """A member that had seen its own fold would memorise these, above all with a tuned trunk."""
    monkeypatch.setattr(scheme_fitting, "TUNING_ROW_COUNT", 1024)
    monkeypatch.setattr(scheme_fitting, "HEAD_ROW_COUNT", 1024)
    monkeypatch.setattr(scheme_fitting, "HEAD_UPDATES", 200)
    survey, labels = bnnrg.pretrained("survey"), np.random.default_rng(0).permutation(40) % 2
    # Each member compiles its own fit, so two of them keep the test short.
    start = replace(
        survey, trunk=GaussianEnsemble.from_members([survey.trunk.select_member(i) for i in (0, 1)])
    )
    posterior = bnnrg.fit_scheme((bnnrg.datasets.simulate(40).images, labels), start=start, tune=True)
    assert -np.log(posterior.conformal.probs).mean() > 0.6


def test_interrupted_fit_repeats_only_missing_and_corrupt_stages(monkeypatch, tmp_path):
    """A stand-in for each stage's fit draws its weights from the prior, with the stage's seed."""
    seeds, failing_seeds = [], {3}

    def sample_prior(model, arrays, update_count, seed, **settings):
        if seed in failing_seeds:
            raise OSError("No space left on device")
        seeds.append(seed)
        rng, priors = np.random.default_rng(seed), model.build_priors()
        means = {site: rng.normal(p.loc, 0.01)[None].astype(np.float16) for site, p in priors.items()}
        return GaussianEnsemble(means, {site: np.abs(mean) / 100 for site, mean in means.items()})

    monkeypatch.setattr(scheme_fitting, "_fit_rows", sample_prior)
    monkeypatch.setattr(scheme_fitting, "TUNING_ROW_COUNT", 16)
    monkeypatch.setattr(scheme_fitting, "HEAD_ROW_COUNT", 16)
    data, out = label_by_morphology(12), tmp_path / "mine.h5"
    with pytest.raises(OSError, match="No space"):
        bnnrg.fit_scheme(data, tune=True, out=out)
    assert seeds == [0, 0, 1, 2]
    (stage_path,) = tmp_path.glob("*/*/member1.npz")
    stage_path.write_bytes(stage_path.read_bytes()[:-100])
    failing_seeds.clear()
    bnnrg.fit_scheme(data, tune=True, out=out)
    assert (seeds[4:], list(tmp_path.iterdir())) == ([1, 3, 4], [out])
    expected = bnnrg.fit_scheme(data, tune=True).predict(data).logits
    np.testing.assert_allclose(bnnrg.load(out).predict(data).logits, expected, atol=1e-3)
    with pytest.raises(bnnrg.InputError, match="exists"):
        bnnrg.fit_scheme(data, out=out)


@pytest.mark.parametrize(
    ("labels", "name", "message"),
    [([0, 0, 0, 1], "own", "3 of FRI, 1 of FRII"), ([0, 0, 1, 1], "default", "already has a scheme")],
)
def test_invalid_scheme_is_refused(labels, name, message):
    with pytest.raises(bnnrg.InputError, match=message):
        bnnrg.fit_scheme((bnnrg.datasets.simulate(4).images, labels), name)
