"""The examples, and every block of Python in the manual, run. A tiny model stands in for the published one."""

import re
import runpy
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PUBLISHED = "HuggingFaceTB/SmolLM2-135M-Instruct"
PAGES = [page for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))) if "```python" in page.read_text()]


def run_page(page, model):
    namespace = {"__name__": "manual"}
    for block in re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL):
        exec(compile(block.replace(PUBLISHED, str(model)), page.name, "exec"), namespace)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_page_runs(page, chat_folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_page(page, chat_folder)


@pytest.mark.network
def test_the_readme_runs_as_written(capsys):
    run_page(ROOT / "README.md", PUBLISHED)
    assert "scatter" in capsys.readouterr().out


@pytest.mark.parametrize("example", sorted(ROOT.glob("examples/*.py")), ids=lambda example: example.name)
def test_an_example_runs(example, chat_folder, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    main = runpy.run_path(str(example))["main"]
    main(*[str(chat_folder)] * (PUBLISHED in example.read_text()))
    assert capsys.readouterr().out
