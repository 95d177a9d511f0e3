import itertools
import json
import re
from xml.etree import ElementTree

import nbclient
import nbformat
import pytest

import jaxcomp
from jaxcomp.llm.pairs import Loaded
from tests.examples import scripts

pytestmark = pytest.mark.notebook


@pytest.fixture
def execute(tmp_path):
    """Runs a notebook in a fresh kernel, and returns its outputs by type."""

    def execute(name, **replaced):
        notebook = nbformat.read(scripts.EXAMPLES / f"{name}.ipynb", 4)
        assert not any(cell.get("outputs") for cell in notebook.cells), "Clear the outputs."
        for cell, (constant, value) in itertools.product(notebook.cells, replaced.items()):
            cell.source = re.sub(rf"(?m)^{constant} = .*", f"{constant} = {value!r}", cell.source)
        nbclient.execute(notebook, cwd=str(tmp_path), timeout=900)
        nbformat.write(notebook, tmp_path / f"{name}.ipynb")
        shown = {}
        for output in (output for cell in notebook.cells for output in cell.get("outputs", ())):
            for kind, content in (output.get("data") or {"printed": output["text"]}).items():
                shown.setdefault(kind, []).append(content)
        return shown

    return execute


def table(markdown):
    rows = (line.strip("|").split("|") for line in markdown.splitlines()[2:])
    return [[float(cell.strip("% ")) for cell in row[1:]] for row in rows]


def test_compress_flax_model(execute):
    shown = execute("compress_flax_model")
    assert len(shown["image/png"]) == 2
    sizes = [float(re.findall(r"([\d.]+)%", summary)[-1]) for summary in shown["text/html"]]
    assert sizes[0] == 100 and 4.5 < sizes[1] <= 5
    assert float(re.findall(r"([\d.]+)% are right", "".join(shown["printed"]))[0]) > 95


def test_quantize_language_model(execute):
    shown = execute("quantize_language_model")
    pages = [ElementTree.fromstring(f"<div>{page}</div>") for page in shown["text/html"]]
    (scores,) = (page for page in pages if "top-1 agreement" in [th.text for th in page.iter("th")])
    floats, gptq, rtn = (
        [float(cell.text.strip(" MB%")) for cell in row[1:] if cell.text]
        for row in scores.iterfind(".//tbody/tr")
    )
    assert gptq[0] == rtn[0] < floats[0] / 2  # Megabytes.
    assert gptq[2] < rtn[2] / 2  # KL.
    assert sum(len(page.findall(".//{*}circle")) for page in pages) == 30 * 7
    assert any(page.find("progress") is not None for page in pages)
    assert "Paris" in "".join(shown["printed"])
    assert "\x1b[" not in "".join(shown["printed"])


def test_train_for_less(execute):
    shown = execute("train_for_less")
    accuracies, held, sent, steps = zip(*table(*shown["text/markdown"]), strict=True)
    assert min(accuracies) > 95 and len(shown["image/png"]) == 3
    assert held[1] < held[0] / 20 and sent[2] <= sent[1] / 5 and steps[3] < steps[2] / 3


def test_check_kernels(execute, tmp_path):
    shown = execute("check_kernels")
    checks = json.loads((tmp_path / "kernels.json").read_text())["checks"]
    assert shown["text/markdown"][0].count("| ok |") == len(checks) > 30
    assert f"0 of {len(checks)} checks failed" in shown["printed"][0]


def test_prune_language_model(execute, tmp_path):
    """On the model's first two blocks, which compile in a fraction of the time."""
    apply, params = jaxcomp.llm.load("HuggingFaceTB/SmolLM2-135M-Instruct")
    short = (
        Loaded(apply.checkpoint.resized({}, range(2))),
        params | {"layers": params["layers"][:2]},
    )
    model = jaxcomp.llm.save(tmp_path / "model", *short)
    shown = execute("prune_language_model", MODEL=str(model), STEPS=10)
    config = json.loads((tmp_path / "out/pruned/config.json").read_text())
    assert config["intermediate_size"] == 1344 and "quantization_config" in config
    page = ElementTree.fromstring(f"<div>{shown['text/html'][-1]}</div>")
    _, _, folder, gguf = (row[3].text for row in page.iterfind(".//tbody/tr"))
    assert float(gguf) == pytest.approx(float(folder), rel=0.05)
