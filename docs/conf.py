"""Sphinx's configuration. It also generates the command reference and the API reference from the code."""

import inspect
import re
import subprocess
import sys

from sphinx.application import Sphinx

import bnnrg

project = html_title = "bnnrg"
release = bnnrg.__version__
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
html_theme = "furo"
html_show_copyright = False
myst_heading_anchors = 4
smartquotes = False  # A double quote is also the sign for arcseconds.
autodoc_member_order = "bysource"
autodoc_typehints = "none"
autodoc_inherit_docstrings = False
napoleon_use_ivar = True
# A page that index.md does not list is still built, linked and searched.
# A name that several classes share, such as `seconds`, links to the first of them.
suppress_warnings = ["toc.not_included", "ref.python"]

MARKER_PATTERN = re.compile(r"^<!-- generated: (\w+) -->$", re.MULTILINE)


def generate_command_reference() -> str:
    """Return Markdown with the help text of every command."""
    command = [sys.executable, "-m", "typer", "bnnrg.cli", "utils", "docs", "--name", "bnnrg"]
    return subprocess.check_output(command, text=True).partition("\n")[2]


def generate_api_reference() -> str:
    """Return autodoc directives for the names in the ``__all__`` of bnnrg and of the modules it exports."""
    modules = [item for name in bnnrg.__all__ if inspect.ismodule(item := getattr(bnnrg, name))]
    sections = []
    for module in bnnrg, *modules:
        names = [name for name in module.__all__ if (module is bnnrg) or name not in bnnrg.__all__]
        members = ", ".join(name for name in names if not inspect.ismodule(getattr(module, name)))
        directive = f".. automodule:: {module.__name__}\n   :members: {members}"
        sections.append(f"## {module.__name__}\n\n```{{eval-rst}}\n{directive}\n```")
    return "\n\n".join(sections)


def insert_reference(application: Sphinx, page_name: str, source: list[str]) -> None:
    """Replace ``<!-- generated: commands -->`` and ``<!-- generated: api -->`` in a page's ``source``."""
    generators = {"commands": generate_command_reference, "api": generate_api_reference}
    source[0] = MARKER_PATTERN.sub(lambda match: generators[match[1]](), source[0])


def setup(application: Sphinx) -> None:
    """Register :func:`insert_reference`. Sphinx calls this function by name."""
    application.connect("source-read", insert_reference)
