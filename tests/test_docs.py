"""The manual's `sh` and `python` examples run, each page in a folder of its own, and its links lead somewhere."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = {str(page.relative_to(ROOT)): page for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]}
EXAMPLE = re.compile(r"^```(sh|python)\n(.*?)^```", re.M | re.S)
SEQUELS = {"docs/runtime.md": ["docs/generation.md", "docs/scoring.md"]}
"""These say that they use an earlier page's bundle, so they run in its folder."""
STARTS = PAGES.keys() - {name for names in SEQUELS.values() for name in names}
RUNNABLE = sorted(name for name in STARTS if EXAMPLE.search(PAGES[name].read_text()))
SLOW = [f"docs/{page}.md" for page in ("handoff", "parity", "precision", "serving", "tensorrt", "training", "triton")]


@pytest.mark.parametrize("name", [pytest.param(x, marks=[pytest.mark.slow] * (x in SLOW)) for x in RUNNABLE])
def test_the_examples_run(name, tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    for page in [name, *SEQUELS.get(name, ())]:
        run_examples(page)
    assert "TensorScatter" not in capfd.readouterr().err  # onnxruntime warns of a cache that is not bound in place.


def run_examples(name):
    scope = {"__name__": __name__}
    for language, code in EXAMPLE.findall(PAGES[name].read_text()):
        if language == "python":
            exec(compile(code, name, "exec"), scope)
        else:
            result = subprocess.run(["bash", "-e", "-c", code], capture_output=True, text=True)
            assert result.returncode == 0, result.stdout[-2000:] + result.stderr[-2000:]


@pytest.mark.parametrize("name", sorted(PAGES))
def test_links_lead_somewhere(name):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", PAGES[name].read_text()):
        path = PAGES[name].parent / target if target else PAGES[name]
        headings = re.findall(r"^#+ (.*)", path.read_text(), re.M)
        assert not anchor or anchor in [re.sub(r"[^\w -]", "", x).lower().replace(" ", "-") for x in headings], anchor
