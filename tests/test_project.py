"""What a user reads and installs: the manual, the examples and the wheel."""

import os
import re
import runpy
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import torch

import avp_fx

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
EXAMPLES = {
    "quickstart": r"worth +[\d,]{3,}",
    "tabular_regression": r"Calibrated: 90 % intervals hold (8[3-9]|9[0-7])%",
    "segmentation": r"area \d+ ± \d+",
    "stream": r"frame 7: .*\ntuned: worth +([3-9]\d|\d{3})",
    "active_learning": r"130 +0\.[89]",
    "training_on_the_likelihood": r"step 600: negative log-likelihood -0\.",
    "text_classifier": r"0\.00\d +0\.0\d+ +Two hours|0\.99\d",
}
pytestmark = pytest.mark.cpu
SLOW_EXAMPLES = "text_classifier", "segmentation", "stream"


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MPLBACKEND", "agg")
    with torch.enable_grad():
        yield


def code_of(page):
    return "\n".join(re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.DOTALL))


@pytest.mark.parametrize("page", [page for page in PAGES if code_of(page)], ids=lambda page: page.name)
def test_a_pages_code_runs_from_top_to_bottom(page, tmp_path):
    (tmp_path / "page.py").write_text(code_of(page), "utf-8")
    torch.compiler.reset()
    assert "avp_fx" in runpy.run_path("page.py")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files(page):
    targets = re.findall(r"\]\((?!http)([^)#]+)", page.read_text("utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_operator_table_is_the_registrys():
    table = runpy.run_path(ROOT / "docs" / "operator_table.py")["table"]()
    assert table in (ROOT / "docs" / "operators.md").read_text("utf-8")


def test_every_public_name_is_in_the_reference():
    reference = (ROOT / "docs" / "api.md").read_text("utf-8")
    assert [name for name in avp_fx.__all__ if f"`{name}" not in reference] == []


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] * (name in SLOW_EXAMPLES)) for name in EXAMPLES]
)
def test_an_example_runs(name, capsys):
    runpy.run_path(ROOT / "examples" / f"{name}.py")
    assert re.search(EXAMPLES[name], capsys.readouterr().out)


def test_the_wheel_holds_every_source_file_and_runs_outside_the_checkout(tmp_path):
    ignored = shutil.ignore_patterns(".*", "build", "*.egg-info", "cache", "__pycache__", "venv")
    shutil.copytree(ROOT, "source", symlinks=True, ignore=ignored)
    # By default the wheel is built from the sdist, which tests that too.
    subprocess.run([sys.executable, "-m", "build", "--no-isolation", "-o", "dist", "source"], check=True)
    with zipfile.ZipFile(next(Path("dist").glob("*.whl"))) as wheel:
        wheel.extractall("installed")
        packed = {name for name in wheel.namelist() if name.endswith(".py")}
    sources = [path for folder in ("avp_fx", "passes") for path in (ROOT / folder).rglob("*.py")]
    assert packed == {
        f"avp_fx/{path.relative_to(ROOT).as_posix().removeprefix('avp_fx/')}" for path in sources
    }
    script = """
import torch, avp_fx
assert "installed" in avp_fx.passes.__file__ and "avp" in torch.compiler.list_backends()
assert avp_fx.transform(torch.nn.Dropout(0.5))(torch.ones(2)).var.tolist() == [1, 1]
"""
    subprocess.run([sys.executable, "-c", script], env=os.environ | {"PYTHONPATH": "installed"}, check=True)


def test_a_clone_without_symbolic_links_runs_in_place():
    for folder in ("avp_fx", "passes"):
        shutil.copytree(ROOT / folder, folder, ignore=shutil.ignore_patterns("passes", "__pycache__"))
    Path("avp_fx/passes").write_text("../passes")  # as Git writes a link there
    script = """
import os, torch, avp_fx
assert avp_fx.passes.pipeline.__file__.startswith(os.getcwd())
assert avp_fx.transform(torch.nn.Dropout(0.5))(torch.ones(2)).var.tolist() == [1, 1]
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_no_module_has_the_name_of_a_public_function():
    modules = {path.stem for folder in ("avp_fx", "passes") for path in (ROOT / folder).rglob("*.py")}
    assert modules.isdisjoint(avp_fx.__all__)
