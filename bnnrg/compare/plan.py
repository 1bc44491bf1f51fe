"""Selection of the runs of a comparison."""

from collections.abc import Iterable, Mapping, Sequence, Sized
from dataclasses import dataclass, field, replace
from itertools import product
from typing import Any, NamedTuple

from bnnrg.classifier.loading import load_classifier
from bnnrg.classifier.model import Classifier
from bnnrg.classifier.posterior import ClassifierPosterior
from bnnrg.classifier.recipes import configure_fit, get_network_name
from bnnrg.classifier.references import is_reference, resolve_method
from bnnrg.datasets import Splits
from bnnrg.errors import InputError, get_option
from bnnrg.galaxies.pretrained import get_posterior_path
from bnnrg.inference import METHODS, Method
from bnnrg.settings import check_count, check_seed, convert_to_scalar

MAIN_GROUP = "methods"
QUICK_SETTINGS: dict[str, dict[str, Any]] = {"ivon": {}, "svi": {}, "hmc": {"warmup": 30, "draws": 50}}
"""Methods and settings of the default comparison, which takes under 10 minutes on two cores."""
PAPER_LABELS = "ivon", "ivon-100n", "svi", "map", "ensemble", "dropout", "laplace", "hmc"
"""Rows of the paper's table. HMC is last, because it takes months on a CPU."""
PAPER_SEED_COUNT = 10
SWEEP_VALUES: dict[str, tuple[float, ...]] = {
    "ess": (0.1, 1.0, 10.0, 100.0),
    "h0": (0.01, 0.1, 0.5, 1.0, 5.0),
    "temperature": (10.0, 1.0, 0.1, 0.01),
}


class Configuration(NamedTuple):
    """The arguments of :func:`bnnrg.fit` that a run specifies."""

    model: Classifier
    method: Method
    start: ClassifierPosterior | None = None


@dataclass(frozen=True)
class Run:
    """Specification of one fit.

    Parameters
    ----------
    label
        Name of the run in tables and file names.
    method
        Name of the inference method, or ``module:name``.
    seed
        Random seed of the fit.
    settings
        Overrides of the method's settings. ``ess`` is a multiple of the training set size.
    recipe
        Name of the recipe, or None for the defaults.
    network
        Name of the network, ``module:name``, or None for the default.
    group
        ``"methods"``, or the name of the swept setting.
    split_seed
        Random seed of the validation split and of the folds, or None to use ``seed``.
    fold, fold_count
        In a cross-validation, the index of the fold that is scored, and the number of folds.
    start
        Name or path of the posterior that the fit begins from.
    """

    label: str
    method: str
    seed: int = 0
    settings: dict[str, Any] = field(default_factory=dict)
    recipe: str | None = None
    network: str | None = None
    group: str = MAIN_GROUP
    split_seed: int | None = None
    fold: int | None = None
    fold_count: int | None = None
    start: str | None = None

    def build_configuration(self, data: Splits) -> Configuration:
        """Build the classifier and the inference method that this run specifies.

        It imports any ``module:name``, so never call it on a run that was read from a file.

        Parameters
        ----------
        data
            Splits that determine the classes, the image size and the training set size.

        Returns
        -------
        Configuration
            The arguments ``model``, ``method`` and ``start`` of :func:`bnnrg.fit`.
        """
        settings, network = dict(self.settings), self.network
        if isinstance(settings.get("ess"), int | float):
            settings["ess"] *= len(data.train)
        start = None if self.start is None else load_classifier(get_posterior_path(self.start), network)
        if start and network is None and self.recipe is None:
            network = get_network_name(start.model)
        return Configuration(*configure_fit(self.method, data, self.recipe, network, settings), start)

    def get_split_seed(self) -> int:
        """Return the seed of the validation split and of the folds."""
        return self.seed if self.split_seed is None else self.split_seed

    def describe_run(self) -> Run:
        """Return the run as its result file stores it."""
        return self


def plan_runs(
    methods: Sequence[str] | None = None,
    seeds: int | None = None,
    recipe: str | None = None,
    network: str | None = None,
    sweeps: Sequence[str] = (),
    settings: dict[str, Any] | None = None,
    *,
    grid: Mapping[str, Sequence[Any]] | None = None,
    split_seed: int | None = None,
    folds: int | None = None,
    start: str | None = None,
) -> list[Run]:
    """List a run for each method and seed, followed by the runs of the iVON sweeps.

    Parameters
    ----------
    methods
        Method names, ``module:name``, or ``"ivon-100n"`` for iVON at ``ess`` = 100 N. The default is no
        method if ``sweeps`` is given, every row of the paper's table if ``recipe`` is given, and
        otherwise iVON, SVI and a short HMC run.
    seeds
        Number of seeds for each method. The default is 10 with a recipe (except for HMC, the
        ensemble and sweeps), and otherwise 1.
    recipe
        Name of the recipe, such as ``"paper"``.
    network
        ``"polar"`` (the default), ``"lenet"`` or ``module:name``.
    sweeps
        iVON settings to sweep: ``"ess"``, ``"h0"`` or ``"temperature"``.
    settings
        Overrides. The key ``name`` applies to every method that has that setting, and the key
        ``method.name`` to that method only.
    grid
        Values of settings, with keys as in ``settings``. Every combination is run.
    split_seed
        Random seed of the validation split and of the folds. By default, each run's own seed.
    folds
        Number of cross-validation folds. By default the test split is scored instead.
    start
        Name or path of the posterior that every fit begins from.

    Returns
    -------
    list[Run]
        The runs, in execution order.
    """
    is_quick = methods is None and recipe is None and not sweeps
    if methods is None:
        methods = () if sweeps else PAPER_LABELS if recipe else tuple(QUICK_SETTINGS)
    if seeds is not None:
        check_count("seeds", seeds)
    templates_by_label = {name: Run(name, name) for name in METHODS} | {
        "ivon-100n": Run("ivon-100n", "ivon", settings={"ess": 100.0})
    }
    templates_by_label |= {name: Run(name.partition(":")[2], name) for name in methods if is_reference(name)}
    names = dict.fromkeys(name if is_reference(name) else name.lower() for name in methods)
    templates = [get_option("method", name, templates_by_label) for name in names] + [
        Run(f"ivon-{sweep}-{value:g}", "ivon", settings={sweep: value}, group=sweep)
        for sweep in dict.fromkeys(sweeps)
        for value in get_option("sweep", sweep, SWEEP_VALUES)
    ]

    values_by_key = {key: [value] for key, value in (settings or {}).items()} | dict(grid or {})
    runs, unused_keys = [], set(values_by_key)
    for template in templates:
        setting_names = vars(resolve_method(template.method))
        quick_settings = QUICK_SETTINGS[template.method] if is_quick else {}
        values: dict[str, Any] = {name: [value] for name, value in quick_settings.items()}
        # Keys with a method prefix are applied last, so that they take precedence.
        for key in sorted(values_by_key, key=lambda key: "." in key):
            prefix, _, name = key.rpartition(".")
            if prefix in (template.label, template.method) or (not prefix and name in setting_names):
                values[name] = values_by_key[key]
                unused_keys.discard(key)
        # The paper has one seed each for HMC and the ensemble.
        is_repeated = recipe and template.group == MAIN_GROUP and template.method not in ("hmc", "ensemble")
        for overrides in expand_grid(values | {name: [value] for name, value in template.settings.items()}):
            run = replace(template, settings=overrides, recipe=recipe, network=network, start=start)
            runs += repeat_run(run, seeds or (PAPER_SEED_COUNT if is_repeated else 1), split_seed, folds)
    if unused_keys:
        raise InputError(f"no method in the comparison has the setting {', '.join(sorted(unused_keys))}")
    return runs


def expand_grid(grid: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Return every combination of the values in ``grid``."""
    for name, values in grid.items():
        if isinstance(values, str) or not isinstance(values, Sized) or not len(values):
            raise InputError(f"the grid of {name} must be a list of one or more values, not {values!r}")
    return [dict(zip(grid, values, strict=True)) for values in product(*grid.values())]


def repeat_run(run: Run, seeds: int | Iterable[int], split_seed: int | None, folds: int | None) -> list[Run]:
    """Return ``run`` for each fold of each of ``seeds``, which may be their number."""
    if not isinstance(seeds, Iterable):
        check_count("seeds", seeds)
        seeds = range(seeds)
    if not (seeds := list(seeds)):
        raise InputError("seeds must not be empty")
    for seed in *seeds, split_seed or 0:
        check_seed(seed)
    if folds is not None:
        check_count("folds", folds, minimum=2)
    run = replace(run, split_seed=convert_to_scalar(split_seed), fold_count=convert_to_scalar(folds))
    return [
        replace(run, seed=int(seed), fold=fold)
        for seed in seeds
        for fold in (range(folds) if folds else [None])
    ]
