import inspect
import re
import sys
from pathlib import Path

import pytest

import jaxcomp
from docs import build_api

ROOT = Path(__file__).parents[1]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").glob("*.md"))]
# A fragment is fenced as "python notest".
SNIPPETS = {
    f"{page.name}-{number}": code
    for page in PAGES
    for number, code in enumerate(re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.S))
}


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[pytest.mark.nnx] * ("nnx" in code))
        for name, code in SNIPPETS.items()
    ],
)
def test_the_code_in_the_docs_runs(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    scope = {"__name__": "snippet"}
    exec(SNIPPETS[name], scope)
    if name == "README.md-0":
        assert (scope["logits"].argmax(-1) == scope["y"]).mean() > 0.95


def test_the_api_reference_is_what_the_docstrings_say(monkeypatch):
    monkeypatch.setitem(sys.modules, "jaxcomp.nnx", None)  # As where Flax cannot load NNX.
    assert build_api.PAGE.read_text("utf-8") == build_api.page(), "Run python docs/build_api.py."


@pytest.mark.parametrize("name", ["jaxcomp.fake_quantize", "jaxcomp.geta", "jaxcomp.llm.quantize"])
def test_the_api_reference_gives_the_real_signatures(name):
    def outline(function):
        return [
            (p.name, p.kind, p.default) for p in inspect.signature(function).parameters.values()
        ]

    page = build_api.PAGE.read_text("utf-8")
    shown = re.search(rf"notest\n{name}(\(.*?)\n```", page, re.S)[1]
    scope = {"LearnedBits": jaxcomp.LearnedBits}
    exec(f"from __future__ import annotations\ndef shown{shown}: ...", scope)
    assert outline(scope["shown"]) == outline(eval(name))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / (file or page.name)
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8").lower(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", each).replace(" ", "-") for each in headings]
