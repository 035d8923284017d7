"""The README, the user's manual and the developers' pages, read as GitHub renders them."""

import functools
import re
from dataclasses import dataclass
from pathlib import Path

from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[2]
PRODUCT = ("appliance", "engine", "webui", "compose", "scripts")


@dataclass(frozen=True)
class Page:
    path: Path

    def __str__(self):
        return self.path.name

    @functools.cached_property
    def text(self):
        return self.path.read_text()

    @functools.cached_property
    def tokens(self):
        return MarkdownIt("commonmark").enable("table").parse(self.text)

    def inline(self, *kinds):
        return [child for token in self.tokens for child in token.children or () if child.type in kinds]

    @property
    def spans(self):
        return [token.content for token in self.inline("code_inline")]

    @property
    def links(self):
        return [token.attrs.get("href") or token.attrs["src"] for token in self.inline("link_open", "image")]

    @property
    def anchors(self):
        titles = [self.tokens[at + 1].content for at, token in enumerate(self.tokens) if token.type == "heading_open"]
        return [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles]

    def blocks(self, language):
        return [token.content for token in self.tokens if token.type == "fence" and token.info == language]

    def block(self, language, holding=""):
        (found,) = [block for block in self.blocks(language) if holding in block]
        return found


README = Page(ROOT / "README.md")
MANUAL = [*map(Page, sorted(ROOT.glob("docs/*.md")))]
PAGES = [README, *MANUAL, *map(Page, sorted(ROOT.glob("docs/internals/*.md")))]


def page(name):
    return next(each for each in PAGES if each.path.stem == name)


@functools.cache
def sources(*folders):
    """The text of each file that is the project's own."""
    files = (file for folder in folders for file in (ROOT / folder).rglob("*"))
    return {file: file.read_text() for file in files if file.suffix in (".py", ".sh", ".yaml", ".html", ".conf")}
