"""What the manual quotes or lists is what the code says."""

import ast
import functools
import re

import pytest

from engine.families import FAMILIES
from tests.docs.generated import PART, PARTS, regenerated
from tests.docs.pages import MANUAL, PAGES, PRODUCT, ROOT, page, sources

VARIABLE = r"\bMOEBOX_[A-Z_]+"


def test_the_generated_parts_are_up_to_date():
    assert sorted(part[2] for each in PAGES for part in PART.finditer(each.text)) == sorted(PARTS)
    for each in PAGES:
        assert each.text == regenerated(each.text), "run `python -m tests.docs.generated`"


def test_the_users_manual_stays_short():
    assert sum(len(each.text.splitlines()) for each in MANUAL) <= 2400, "cut what a user never needs"


@functools.cache
def messages():
    """Each string of Python, with a gap for what is filled in, and each line of shell."""
    found = []
    for file, text in sources(*PRODUCT).items():
        if file.suffix == ".sh":
            found += text.splitlines()
        elif file.suffix == ".py":
            nodes = list(ast.walk(ast.parse(text)))
            docstrings = {node.value for node in nodes if isinstance(node, ast.Expr)}
            for node in nodes:
                if isinstance(node, ast.JoinedStr):
                    found.append("".join(part.value if isinstance(part, ast.Constant) else "…" for part in node.values))
                elif isinstance(node, ast.Constant) and isinstance(node.value, str) and node not in docstrings:
                    found.append(node.value)
    return "\n".join(found)


def test_troubleshooting_quotes_real_messages():
    symptoms = " ".join(re.findall(r"^\| (`.*?) \|", page("troubleshooting").text, re.MULTILINE))
    quotes = re.findall("`(.*?)`", symptoms)
    patterns = {quote: ".*".join(map(re.escape, quote.split("…"))) for quote in quotes}
    assert quotes and [quote for quote, pattern in patterns.items() if not re.search(pattern, messages())] == []


def test_the_error_codes_are_real():
    cells = re.findall(r"^\| \d{3} \| (.*?) \|", page("inference-api").text, re.MULTILINE)
    codes = set(re.findall(r"`(\w+)`", " ".join(cells)))
    assert codes and codes <= set(messages().splitlines())


def test_the_variables_are_real_and_none_is_left_out():
    manual = set(re.findall(VARIABLE, " ".join(each.text for each in PAGES)))
    anywhere = " ".join([*sources(*PRODUCT, "tests").values(), (ROOT / "Dockerfile").read_text()])
    assert manual <= set(re.findall(VARIABLE, anywhere))
    assert set(re.findall(f'"({VARIABLE})"', " ".join(sources("appliance", "engine").values()))) <= manual


@pytest.mark.parametrize("architecture", FAMILIES)
def test_every_family_is_listed(architecture):
    assert architecture in page("models").spans
