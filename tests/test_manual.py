"""Every code sample of the manual and of the docstrings runs."""

import doctest
import pkgutil
import re
from pathlib import Path

import pytest

import nmode
import nmode_backends
from tests.targets import find_target

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
MODULES = [
    module.name
    for package in (nmode, nmode_backends)
    for module in pkgutil.walk_packages(package.__path__, f"{package.__name__}.")
]


@pytest.fixture(autouse=True)
def _scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MPLBACKEND", "Agg")


@pytest.mark.parametrize(
    "page", [p for p in PAGES if "```python" in p.read_text()], ids=lambda p: p.name
)
def test_page_runs(page):
    if page.name == "gpu.md" and not (find_target("cupy") and find_target("torch-cuda")):
        pytest.skip("needs a GPU")
    namespace = {"__name__": "manual"}
    for sample in re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE):
        try:
            exec(compile(sample, str(page), "exec"), namespace)
        except ModuleNotFoundError as error:
            pytest.skip(f"needs {error.name}")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files(page):
    links = re.findall(r"\]\((?!https?:|#)([^)#\s]+\.\w+)", page.read_text())
    assert [link for link in links if not (page.parent / link).exists()] == []


@pytest.mark.parametrize("name", MODULES)
def test_docstring_examples(name):
    module = pytest.importorskip(name, exc_type=ModuleNotFoundError)
    assert doctest.testmod(module, optionflags=doctest.NORMALIZE_WHITESPACE).failed == 0
