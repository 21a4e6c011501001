"""Runs the Python examples of the README and the manual. The blocks of a page share their variables."""

import re
from pathlib import Path

import pytest
import torch

ROOT = Path(__file__).parents[2]
EXAMPLE = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)
PAGES = [
    page for page in [*ROOT.glob("README.md"), *sorted(ROOT.glob("docs/*.md"))] if EXAMPLE.search(page.read_text())
]


def devices_needed(code):
    return set() if "is_available" in code else set(re.findall(r"""["'.](cuda|npu)["':(]""", code))


def marked(page):
    on_gpu = "cuda" in devices_needed(page.read_text()) or "cuda.is_available" in page.read_text()
    return [page, *([pytest.param(page, marks=pytest.mark.cuda, id=f"{page.name}-cuda")] if on_gpu else [])]


@pytest.mark.parametrize("page", [entry for page in PAGES for entry in marked(page)], ids=lambda page: page.name)
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    variables, missing = {"__name__": "example"}, set()
    for number, code in enumerate(EXAMPLE.findall(page.read_text()), 1):
        compiled = compile(code, f"{page.name}, example {number}", "exec")
        if needed := devices_needed(code) - {getattr(accelerator, "type", None)}:
            missing |= needed
        else:
            exec(compiled, variables)
    if missing:
        pytest.skip(f"some examples need a {' or '.join(missing)} device")


@pytest.mark.parametrize("page", [*ROOT.glob("*.md"), *sorted(ROOT.glob("docs/*.md"))], ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#\s]+)", re.sub(r"(?s)```.*?```|`[^`\n]*`", "", page.read_text()))
    assert [target for target in targets if not (page.parent / target).exists()] == []
