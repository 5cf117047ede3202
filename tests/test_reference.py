import pytest

from scripts.reference import DOCS, PAGES, key_sections


@pytest.mark.parametrize("file", PAGES)
def test_a_generated_page_is_current(file):
    assert (DOCS / file).read_text(encoding="utf-8") == PAGES[file](), "run `python -m scripts.reference`"


def test_every_key_has_a_docstring_under_its_field():
    assert [key for keys in key_sections().values() for key, _, description in keys if not description] == []
