"""The manual's pages and examples, for the tests that check them."""

import re

import pytest
from support import REPOSITORY

PAGES = [REPOSITORY / "README.md", *sorted((REPOSITORY / "docs").rglob("*.md"))]


def name_of(page):
    return str(page.relative_to(REPOSITORY))


def examples(language):
    """A test parameter for each block of code in this language."""
    found = []
    for page in PAGES:
        for number, text in enumerate(re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.S | re.M), 1):
            found.append(pytest.param(text, id=f"{name_of(page)}-{number}"))
    return found
