import warnings
from dataclasses import replace

import arviz as az
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from matplotlib import pyplot
from scipy.stats import norm

import bnnrg
from bnnrg.datasets.splitting import concatenate_datasets
from bnnrg.posterior.approximations import Gaussian
from examples import (
    NOISE,
    PRIOR_SCALE,
    fit_tiny_model,
    make_regression_data,
    make_tiny_splits,
    solve_regression,
)

pytestmark = pytest.mark.xdist_group("arviz")
X, Y = make_regression_data(row_count=120)
TRAIN, TEST = (X[:60], Y[:60]), (X[60:], Y[60:])
PLOT_NAMES = "forest", "trace", "rank", "energy", "prior_posterior"


def regression_model(x, y=None):
    w = numpyro.sample("w", dist.Normal(0, PRIOR_SCALE).expand([3]).to_event(1))
    numpyro.deterministic("total", w.sum())
    numpyro.sample("y", dist.Normal(numpyro.deterministic("mean", x @ w), NOISE), obs=y)


@pytest.fixture(scope="module", name="posterior")
def fit_regression():
    with warnings.catch_warnings(action="ignore", category=bnnrg.ConvergenceWarning):
        return bnnrg.fit(regression_model, TRAIN, "nuts", chains=2, warmup=150, draws=400, max_tree_depth=4)


@pytest.fixture(scope="module", name="tree")
def export_regression(posterior):
    return posterior.to_arviz()


def test_regression_groups_have_known_distributions(tree):
    w, prior_w = tree.posterior["w"].values, tree.prior["w"].values
    np.testing.assert_allclose(tree.posterior["total"], w.sum(-1), atol=1e-5)
    np.testing.assert_allclose(tree.predictions["mean"], w @ TRAIN[0].T, atol=1e-4)
    np.testing.assert_allclose(tree.log_prior["w"], norm.logpdf(w, 0, PRIOR_SCALE).sum(-1), rtol=1e-5)
    assert prior_w.std() == pytest.approx(PRIOR_SCALE, rel=4 / (2 * prior_w.size) ** 0.5)
    for group, weights in ("posterior_predictive", w), ("prior_predictive", prior_w):
        residuals = tree[group]["y"].values - weights @ TRAIN[0].T
        # Each row's noise is drawn again for each draw.
        assert residuals.std(1).mean() == pytest.approx(NOISE, rel=0.02)


def test_sampler_statistics_have_energy_and_tree_depth(tree):
    statistics = tree.sample_stats
    # The kinetic energy of 3 latents has a mean of 1.5 and a standard deviation of 1.22.
    assert float((statistics["energy"] + statistics["lp"]).mean()) == pytest.approx(1.5, abs=0.25)
    depth, step_count = statistics["tree_depth"].values, statistics["n_steps"].values
    assert ((2 ** (depth - 1) <= step_count) & (step_count < 2**depth)).all()
    np.testing.assert_array_equal(statistics["reached_max_treedepth"], depth == 4)


@pytest.mark.parametrize("is_classifier", [False, True])
def test_arviz_functions_accept_export(tree, is_classifier):
    if is_classifier:
        tree = fit_tiny_model("hmc").to_arviz(prior_draws=24)
    with warnings.catch_warnings(action="ignore"):
        assert len(az.summary(tree)) == len(az.psense_summary(tree)) == (16 if is_classifier else 4)
        assert {"bfmi", "divergent"} <= az.diagnose(tree, return_diagnostics=True)[1].keys()
        for name in "ppc_pava" if is_classifier else "ppc_dist", *PLOT_NAMES:
            variables = {"var_names": "layers_1.bias" if is_classifier else "total"}
            getattr(az, f"plot_{name}")(tree, **variables if name in ("trace", "rank") else {})
    pyplot.close("all")


def test_sites_selects_deterministic_site_and_rejects_unknown_name(posterior):
    assert list(posterior.to_arviz(sites=["mean"], prior_draws=0).posterior) == ["mean"]
    with pytest.raises(bnnrg.InputError, match=r"unknown site 'slope'.*total"):
        posterior.to_arviz(sites=["slope"], prior_draws=0)


def test_improper_prior_omits_only_prior_groups(posterior):
    def flat_model(x, y):
        w = numpyro.sample("w", dist.ImproperUniform(dist.constraints.real, (), (3,)))
        numpyro.sample("y", dist.Normal(x @ w, NOISE), obs=y)

    tree = replace(posterior, model=flat_model).to_arviz()
    assert "posterior_predictive" in tree
    assert "prior" not in tree


def test_held_out_elpd_matches_exact_predictive_density_and_ranks_fits(posterior):
    mean, precision = solve_regression(*TRAIN)
    variances = NOISE**2 + np.einsum("ri,ij,rj->r", TEST[0], np.linalg.inv(precision), TEST[0])
    elpd = posterior.estimate_elpd(TEST)
    assert elpd.elpd == pytest.approx(norm.logpdf(TEST[1], TEST[0] @ mean, variances**0.5).sum(), abs=0.5)
    point_estimate = replace(posterior, approximation=Gaussian(np.zeros(3), np.zeros(3))).estimate_elpd(TEST)
    assert point_estimate.elpd == pytest.approx(norm.logpdf(TEST[1], 0, NOISE).sum(), rel=1e-5)
    assert list(az.compare({"zero": point_estimate, "nuts": elpd}).index) == ["nuts", "zero"]
    with pytest.raises(bnnrg.InputError, match="these are the training data"):
        posterior.estimate_elpd(TRAIN)


def test_classifier_elpd_matches_nll_and_rejects_training_galaxies():
    posterior, splits = fit_tiny_model("map"), make_tiny_splits()
    expected = -51 * bnnrg.evaluate(posterior, splits.test)["nll"]
    assert posterior.estimate_elpd(splits.test).elpd == pytest.approx(expected, rel=1e-3, abs=1e-4)
    with pytest.raises(bnnrg.InputError, match="23 of these galaxies were trained on"):
        posterior.estimate_elpd(splits.train)
    with pytest.warns(bnnrg.InputWarning, match="1 of these galaxies were trained on, and are left out"):
        assert (
            posterior.estimate_elpd(concatenate_datasets(splits.test, splits.train[:1])).n_data_points == 51
        )


def test_sites_that_were_not_inferred_stay_fixed_in_prior():
    posterior = fit_tiny_model("map")
    posterior = replace(posterior, settings=posterior.settings | {"latent_sites": "layers_1.*"})
    tree = posterior.to_arviz(prior_draws=0)
    assert set(tree.log_prior) == {"layers_1.kernel", "layers_1.bias"}
    assert set(tree.posterior) == {"layers_1.kernel.rms", "layers_1.bias", "probability"}
    prior = posterior.to_arviz(sites=["layers_0.bias", "layers_1.bias"], prior_draws=2).prior
    np.testing.assert_array_equal(prior["layers_0.bias"][0], posterior.draws(2)["layers_0.bias"])
    assert prior["layers_1.bias"].std("draw").min() > 0


def test_posterior_group_has_probabilities_of_named_galaxies():
    posterior, test = fit_tiny_model("ivon"), make_tiny_splits().test
    tree = posterior.to_arviz(test, draws=20, galaxies=[7, 2], prior_draws=20)
    assert list(tree.posterior["galaxy"]) == [7, 2]
    np.testing.assert_allclose(
        tree.posterior["probability"], tree.predictions["probs"][:, :, [7, 2]], atol=1e-6
    )
    other_tree = posterior.to_arviz(draws=20, galaxies=test[[7, 2]], prior_draws=20)
    for group in "posterior", "prior":
        np.testing.assert_allclose(other_tree[group]["probability"], tree[group]["probability"], atol=1e-6)
    with pytest.raises(bnnrg.InputError, match="no galaxy with the id '99'"):
        posterior.to_arviz(galaxies=[99])
