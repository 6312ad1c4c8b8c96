"""dashboard.po has exactly the text of the templates and of the dashboard's Python."""

import re
from importlib.resources import files

import pytest
from babel.messages.extract import DEFAULT_KEYWORDS, extract_from_dir
from babel.messages.pofile import escape, read_po

from gardu.messages import LOCALE_DIR

CATALOGUE = LOCALE_DIR / "id/LC_MESSAGES/dashboard.po"
PLACEHOLDER = re.compile(r"%\((\w+)\)s")


def forms_of(text):
    return (text,) if isinstance(text, str) else tuple(text)


@pytest.fixture(scope="module")
def used():
    """The context and the English forms of each text."""
    found = extract_from_dir(
        str(files("gardu_server.web")),
        method_map=[("**.py", "python"), ("**.html", "jinja2.ext:babel_extract")],
        options_map={"**.html": {"silent": "false"}},
        keywords=DEFAULT_KEYWORDS | {"error_text": None},
    )
    return {(context, forms_of(text)) for _, _, text, _, context in found}


@pytest.fixture(scope="module")
def entries():
    with CATALOGUE.open("rb") as file:
        found = [entry for entry in read_po(file, abort_invalid=True) if entry.id]
    assert len(found) + 1 == CATALOGUE.read_text().count("\nmsgid "), "an entry is there twice"
    assert [entry.id for entry in found if entry.fuzzy] == []
    return {(entry.context, forms_of(entry.id)): forms_of(entry.string) for entry in found}


def as_entries(keys):
    lines = []
    for context, (text, *plural) in sorted(keys, key=str):
        lines += ["", f"msgctxt {escape(context)}"] if context else [""]
        lines.append(f"msgid {escape(text)}")
        lines += [f"msgid_plural {escape(*plural)}", 'msgstr[0] ""'] if plural else ['msgstr ""']
    return "\n".join(lines)


def test_every_text_has_an_entry(used, entries):
    if missing := used - entries.keys():
        pytest.fail(f"Add to {CATALOGUE}, and translate:\n{as_entries(missing)}", pytrace=False)


def test_every_entry_is_used(used, entries):
    if unused := entries.keys() - used:
        pytest.fail(f"Remove from {CATALOGUE}:\n{as_entries(unused)}", pytrace=False)


def test_every_translation_has_the_placeholders_of_its_english(entries):
    for (_, english), indonesian in entries.items():
        names = set(PLACEHOLDER.findall(english[0]))
        for text in english + indonesian:
            assert text, english
            assert set(PLACEHOLDER.findall(text)) == names, text
            assert "%" not in PLACEHOLDER.sub("", text).replace("%%", ""), f"write %% in {text}"


def test_no_text_holds_markup(entries):
    """Jinja escapes the values in a text but not the text, which may stand in an attribute."""
    for (_, english), indonesian in entries.items():
        assert not re.search(r'[<>&"]', "".join(english + indonesian)), english
