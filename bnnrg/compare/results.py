"""Result types of a comparison's runs, and their JSON files. Each field name is a key of the file."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from bnnrg.compare.plan import Run
from bnnrg.errors import InputError
from bnnrg.inference import METHODS
from bnnrg.posterior.diagnostics import Diagnostics
from bnnrg.storage import write_text

SIGNIFICANT_DIGITS = 5


@dataclass(frozen=True)
class LearningCurve:
    """Validation NLL of single draws (``nll``) against wall time (``seconds``)."""

    seconds: list[float]
    nll: list[float]


@dataclass(frozen=True)
class RunMetadata:
    """A run, the name of its network, and the digest of each of its datasets by name (``data``)."""

    run: Run
    network: str
    data: dict[str, str]
    configuration: str = field(default="", kw_only=True)
    """The digest of the model and the method, which all seeds and folds share."""
    model_digest: str = field(default="", kw_only=True)
    """The digest of the network, the prior and any fixed sites."""

    @property
    def title(self) -> str:
        """The label, the seed and any fold."""
        fold = "" if self.run.fold is None else f", fold {self.run.fold}"
        return f"{self.run.label}, seed {self.run.seed}{fold}"


@dataclass(frozen=True)
class FailedRun(RunMetadata):
    """Result of a run that raised an exception, whose message is ``failure``."""

    failure: str


@dataclass(frozen=True, kw_only=True)
class CompletedRun(RunMetadata):
    """Measurements of a fitted posterior.

    Attributes
    ----------
    error, balanced_error, nll, brier, ece, uce
        Test scores, in the units of :func:`bnnrg.evaluate`.
    validation_error, validation_nll
        Validation scores.
    seconds, device
        Wall time of the fit, and the hardware that ran it.
    settings, prior
        Every setting of the method, and a description of the prior.
    inferred_sites
        ``"all"``, or the patterns of the setting ``latent_sites``.
    probs, labels, galaxies
        The predictive probabilities (source, class) of the test set, its labels, and its images' digests.
    energy, auroc
        Energy scores of each dataset, and their AUROC against the test set for each shifted dataset.
    pvalue_auroc, flagged
        The same AUROC for the shift p-value, and the percentage of each dataset that it flags at 0.05.
    calibration
        Reliability bins of ``"ece"`` and ``"uce"``.
    curve, diagnostics
        The learning curve, and the result of :func:`bnnrg.diagnose`.
    start_error, start_nll, trace
        For samplers only: test scores of the initial positions, and the centred log density
        (chain, draw).
    """

    error: float
    balanced_error: float | None = None
    nll: float
    brier: float
    ece: float
    uce: float
    validation_error: float
    validation_nll: float
    seconds: float
    settings: dict[str, Any]
    prior: str
    inferred_sites: str = "all"
    probs: list[list[float]]
    labels: list[int] = field(default_factory=list)
    galaxies: list[str] = field(default_factory=list)
    energy: dict[str, list[float]]
    auroc: dict[str, float]
    pvalue_auroc: dict[str, float] = field(default_factory=dict)
    flagged: dict[str, float] = field(default_factory=dict)
    calibration: dict[str, list[list[float]]]
    curve: LearningCurve
    diagnostics: Diagnostics
    start_error: float | None = None
    start_nll: float | None = None
    trace: list[list[float]] | None = None
    device: str

    @property
    def budget(self) -> str:
        """The number of epochs or iterations, as text."""
        settings = self.settings
        if not {"chains", "draws", "thinning", "rotations"} <= settings.keys() and "epochs" not in settings:
            return ""
        if "epochs" not in settings:
            text = f"{settings['chains']} chains x {settings['draws'] * settings['thinning']} iterations"
            text += f", {settings['rotations']} rotations" if settings["rotations"] > 1 else ""
        else:
            text = (
                f"{settings['members']} x " if "members" in settings else ""
            ) + f"{settings['epochs']} epochs"
        return text + ("" if settings.get("augment", True) else ", no augmentation")


type RunResult = CompletedRun | FailedRun


def write_result(path: Path, result: RunResult) -> None:
    """Write ``result`` as JSON, with measurements, but not settings, rounded to ``SIGNIFICANT_DIGITS``."""
    fields = {
        name: value if name in ("run", "settings") else _round_floats(value)
        for name, value in asdict(result).items()
        if value is not None
    }
    write_text(path, json.dumps(fields, separators=(",", ":")) + "\n")


def read_result(path: Path) -> RunResult:
    """Return the result that :func:`write_result` wrote to ``path``."""
    try:
        fields = json.loads(path.read_bytes())
        fields["run"] = Run(**fields["run"])
        if "failure" in fields:
            return FailedRun(**fields)
        diagnostics = fields["diagnostics"]
        diagnostics |= {name: tuple(diagnostics.get(name, ())) for name in ("warnings", "notes")}
        return CompletedRun(
            **fields | {"curve": LearningCurve(**fields["curve"]), "diagnostics": Diagnostics(**diagnostics)}
        )
    except (KeyError, TypeError, ValueError) as error:
        raise InputError(f"invalid result file {path}: {error}; delete it to repeat that run") from error


def read_results(directory: Path) -> dict[str, RunResult]:
    """Return the results in a comparison's ``directory`` by run name, sorted by network, method and sweep."""

    def get_sort_key(item: tuple[str, RunResult]) -> tuple[Any, ...]:
        run = item[1].run
        method_index = [*METHODS, run.method].index(run.method)
        return item[1].network, method_index, run.settings.get(run.group, 0), run.label, run.seed, item[0]

    results = [(path.stem, read_result(path)) for path in directory.glob("results/*.json")]
    return dict(sorted(results, key=get_sort_key))


def _round_floats(value: Any) -> Any:
    return json.loads(
        json.dumps(value), parse_float=lambda text: float(f"{float(text):.{SIGNIFICANT_DIGITS}g}")
    )
