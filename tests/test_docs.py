"""The examples in the README and the docs run, and the docs are complete."""

import re
from pathlib import Path

import pytest

import compjax

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def code(page):
    return "\n".join(
        re.findall(r"^```python\n(.*?)^```", page.read_text(), re.M | re.S)
    )


@pytest.mark.parametrize("page", list(filter(code, PAGES)), ids=lambda page: page.name)
def test_the_examples_run(page, capsys):
    for extra in ("flax", "equinox", "matplotlib"):
        if re.search(rf"^(from|import) {extra}", code(page), re.M):
            pytest.importorskip(extra)
    exec(compile(code(page), page.name, "exec"), {"__name__": "__main__"})
    if page.name == "README.md":
        assert capsys.readouterr().out.startswith("2.00\n")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\(([\w./-]+)(?:#([\w-]+))?\)", page.read_text()):
        assert (page.parent / path).exists()
        if anchor:
            heading = "# " + anchor.replace("-", " ") + "\n"
            assert heading in (page.parent / path).read_text().lower().replace("-", " ")


def test_the_api_page_has_every_public_name():
    text = (ROOT / "docs/api.md").read_text()
    assert [name for name in compjax.__all__ if f"`{name}" not in text] == []
