"""The relative links and anchors of the manual."""

import re
from itertools import pairwise
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest
from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").rglob("*.md"))]


def parse_page(path):
    return MarkdownIt("commonmark").enable("table").parse(path.read_text())


def list_anchors(path):
    """Return the anchors that GitHub generates for the headings of `path`."""
    anchors = []
    for opening, inline in pairwise(parse_page(path)):
        if opening.type == "heading_open":
            text = "".join(child.content for child in inline.children)
            anchors.append(re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-"))
    return anchors


def list_links(path):
    """Return the targets of the links and images of `path`, in Markdown or HTML syntax."""
    links = []
    for block in parse_page(path):
        for token in [block, *(block.children or [])]:
            links += [token.attrs[name] for name in ("href", "src") if name in token.attrs]
            if token.type in ("html_block", "html_inline"):
                links += re.findall(r'(?:href|src)="([^"]+)"', token.content)
    return links


def find_broken_links(path):
    broken_links = []
    for link in list_links(path):
        url = urlsplit(link)
        if url.scheme:
            continue
        target = path.parent / unquote(url.path) if url.path else path
        anchor = unquote(url.fragment)
        if not target.exists() or (anchor and anchor not in list_anchors(target)):
            broken_links.append(link)
    return broken_links


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_relative_links_resolve(page):
    assert find_broken_links(page) == []


def test_broken_links_are_found(tmp_path):
    page = tmp_path / "page.md"
    page.write_text(
        "# The `auto` config, again\n\n[a](#the-auto-config-again) [b](page.md#absent)\n\n"
        '| c |\n| --- |\n| [d](absent.md) |\n\n<img src="absent.png">\n'
    )
    assert find_broken_links(page) == ["page.md#absent", "absent.md", "absent.png"]


def test_readme_links_to_every_page():
    linked_pages = {ROOT / urlsplit(link).path for link in list_links(PAGES[0])}
    assert set(PAGES[1:]) - linked_pages == set()
