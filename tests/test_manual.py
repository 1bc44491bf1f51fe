"""The manual's examples run as written, with fewer training epochs for classifiers.

A new page in ``docs/`` needs no change here. Its ``python`` blocks and its ``bnnrg`` commands run in order,
in a directory with the files of ``write_example_inputs``. A block whose first line is ``# name.py`` is
saved as that module instead.
"""

import importlib
import logging
import re
import shlex
import warnings
from itertools import pairwise
from pathlib import Path

import pytest
from matplotlib import pyplot
from PIL import Image

import bnnrg
from bnnrg import cli
from bnnrg.classifier.objective import ClassifierObjective
from bnnrg.inference.methods.training import Training
from sky_examples import get_reference_image, make_catalogue, write_field, write_image

REPOSITORY_ROOT = Path(__file__).parents[1]
CLASSIFIER_TOPICS = "survey", "training", "pretrained", "posterior", "data", "temperature", "commands"
CLASSIFIER_PAGES = (
    "README.md",
    "docs/getting-started.md",
    *(f"docs/{topic}.md" for topic in CLASSIFIER_TOPICS),
)
"""These share one namespace and one directory, so each can use the results of those before it."""
REGRESSION_PAGES = "docs/ivon.md", "docs/methods.md", "docs/models.md"
UNEXECUTED_PAGES = tuple(f"docs/{topic}.md" for topic in ("catalogues", "clusters", "images", "speed"))
"""Their examples need a cluster, or files that only a user has."""
MODULE_HEADER_PATTERN = re.compile(r"# (\w+\.py)\n")
CODE_BLOCK_PATTERN = re.compile(r"```(python|sh)\n(.*?)```", re.DOTALL)
LINK_PATTERN = re.compile(r"\]\((?!http)([^)#]*)#?([^)]*)\)")


def read_code_blocks(*page_names):
    for page_name in page_names:
        yield from CODE_BLOCK_PATTERN.findall((REPOSITORY_ROOT / page_name).read_text(encoding="utf-8"))


def parse_commands(shell_code):
    """Return the arguments of each line of ``shell_code`` that runs ``bnnrg``."""
    lines = (shlex.split(line, comments=True) for line in shell_code.replace("\\\n", "").splitlines())
    return [tokens[1:] for tokens in lines if tokens[:1] == ["bnnrg"]]


STANDALONE_PAGES = [
    page_name
    for page_name in sorted(f"docs/{path.name}" for path in REPOSITORY_ROOT.glob("docs/*.md"))
    if page_name not in CLASSIFIER_PAGES + REGRESSION_PAGES + UNEXECUTED_PAGES
    and any(language == "python" or parse_commands(code) for language, code in read_code_blocks(page_name))
]


def read_anchors(page_path):
    headings = re.findall(r"^#+ (.*)", page_path.read_text(encoding="utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def write_example_inputs(directory):
    """Write the mosaic, catalogue, cutouts and labels that the examples refer to."""
    _, positions = write_field(directory)
    make_catalogue(*positions).write(directory / "sources.fits")
    (directory / "stamps").mkdir()
    write_image(directory / "stamps/a.fits", get_reference_image())
    galaxies = bnnrg.datasets.mirabest(subset="uncertain").train[:80]
    lines = ["file,class\n"]
    for source_id, image, label in zip(galaxies.ids, galaxies.images, galaxies.labels, strict=True):
        Image.fromarray(image).save(directory / f"stamps/{source_id}.png")
        lines.append(f"{source_id},{galaxies.class_names[label]}\n")
    (directory / "labels.csv").write_text("".join(lines))


@pytest.fixture(name="run_pages")
def prepare_page_runner(run_command, tmp_path, monkeypatch, caplog):
    """Return a function that runs the examples of pages in one namespace, and returns that namespace."""
    resolve_settings = Training.resolve_settings
    monkeypatch.setattr(
        Training,
        "resolve_settings",
        lambda self, objective: resolve_settings(
            self.replace(epochs=2) if isinstance(objective, ClassifierObjective) else self, objective
        ),
    )
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    write_example_inputs(tmp_path)

    def run_example_command(arguments):
        output_exists = any(
            option == "--out" and Path(value).is_file() for option, value in pairwise(arguments)
        )
        caplog.clear()
        with warnings.catch_warnings(record=True, action="always") as emitted_warnings:
            for category in bnnrg.ConvergenceWarning, bnnrg.InputWarning:
                warnings.simplefilter("ignore", category)
            exit_status, _, stderr = run_command(*arguments, *["--overwrite"] * output_exists)
        assert exit_status == 0, (arguments, stderr)
        assert [str(warning) for warning in emitted_warnings] == [], arguments
        assert [record for record in caplog.records if record.levelno >= logging.WARNING] == [], arguments

    def run_pages(*page_names):
        namespace = {"__name__": "__main__", "bnnrg": bnnrg}
        for language, code in read_code_blocks(*page_names):
            if language == "sh":
                for arguments in parse_commands(code):
                    run_example_command(arguments)
            elif match := MODULE_HEADER_PATTERN.match(code):
                Path(match[1]).write_text(code)
                importlib.invalidate_caches()
            else:
                with warnings.catch_warnings(action="ignore"):
                    exec(code, namespace)
        return namespace

    yield run_pages
    pyplot.close("all")


@pytest.mark.real_data
@pytest.mark.optimised
def test_classifier_examples_run_and_commands_emit_no_library_warning(run_pages):
    run_pages(*CLASSIFIER_PAGES)


@pytest.mark.real_data
@pytest.mark.optimised
@pytest.mark.parametrize("page_name", STANDALONE_PAGES)
def test_standalone_page_examples_run(page_name, run_pages):
    run_pages(page_name)


def test_every_command_has_an_example_that_runs():
    shell_blocks = [
        code for language, code in read_code_blocks(*CLASSIFIER_PAGES, *STANDALONE_PAGES) if language == "sh"
    ]
    command_names = {arguments[0] for arguments in parse_commands("".join(shell_blocks))}
    # test_cli.py runs the demo, with warnings as errors.
    assert {*command_names, "demo"} == {entry.name for entry in cli.app.registered_commands}


@pytest.mark.filterwarnings("ignore::bnnrg.ConvergenceWarning")
def test_regression_examples_recover_least_squares_slope():
    namespace = {}
    for language, code in read_code_blocks(*REGRESSION_PAGES):
        if language == "python":
            exec(code, namespace)
    x, y = namespace["x"], namespace["y"]
    guide_slope = float(namespace["guide"].locs(namespace["result"].params)["slope"])
    posterior_slope = float(namespace["posterior"].draws(1000)["slope"].mean())
    assert guide_slope == pytest.approx(posterior_slope, abs=0.02)
    assert [guide_slope, posterior_slope] == pytest.approx([x @ y / (x @ x)] * 2, abs=0.02)


def test_relative_links_resolve_to_files_and_headings():
    for page_path in REPOSITORY_ROOT / "README.md", *REPOSITORY_ROOT.glob("docs/*.md"):
        for target, anchor in LINK_PATTERN.findall(page_path.read_text(encoding="utf-8")):
            target_path = page_path.parent / target if target else page_path
            assert target_path.exists(), (page_path.name, target)
            assert not anchor or anchor in read_anchors(target_path), (page_path.name, target, anchor)
