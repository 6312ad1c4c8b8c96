import ast
import json
from functools import cache
from string import Formatter

import pytest
from babel.messages.pofile import read_po
from pydantic import BaseModel

from gardu import messages
from gardu.messages import LOCALE_DIR, Message, message_of, sentences, verbatim
from tests.support.processes import ROOT

DOMAINS = sorted(path.stem for path in LOCALE_DIR.glob("en/LC_MESSAGES/*.po"))


@cache
def entries(language, domain):
    """Each entry's forms, by its code."""
    with (LOCALE_DIR / language / "LC_MESSAGES" / f"{domain}.po").open("rb") as file:
        found = [entry for entry in read_po(file, abort_invalid=True) if entry.id]
    plain = {f"{domain}.{e.id}": (e.string,) for e in found if not e.pluralizable}
    return plain | {f"{domain}.{e.id[0]}": e.string for e in found if e.pluralizable}


def fields(forms):
    return {name for form in forms for _, name, _, _ in Formatter().parse(form) if name}


@cache
def uses():
    """Each `Message(...)` in the source: its place, code and parameters.

    A code that is an f-string is given as its start and a star.
    """
    found = []
    for path in (p for top in ("sdk", "backend", "worker") for p in (ROOT / top).rglob("*.py")):
        text = path.read_text()
        for node in ast.walk(ast.parse(text)) if "Message(" in text else ():
            if isinstance(node, ast.Call) and getattr(node.func, "id", "") == "Message":
                match node.args:
                    case [ast.Constant(code)]:
                        pass
                    case [ast.JoinedStr([ast.Constant(start), *_])]:
                        code = f"{start}*"
                    case _:
                        continue
                found.append((f"{path}:{node.lineno}", code, {kw.arg for kw in node.keywords}))
    return found


def codes_meant_by(code, known):
    if code.endswith("*"):
        return [other for other in known if other.startswith(code[:-1])]
    return [code] if code in known else []


@pytest.mark.parametrize("domain", DOMAINS)
def test_both_languages_have_the_same_entries_and_parameters(domain):
    english, indonesian = entries("en", domain), entries("id", domain)
    assert english.keys() == indonesian.keys()
    for code in english:
        assert all(english[code] + indonesian[code]), code
        assert fields(english[code]) - {"count"} == fields(indonesian[code]) - {"count"}, code


def test_the_source_and_the_catalogues_agree():
    known = {code: forms for domain in DOMAINS for code, forms in entries("en", domain).items()}
    problems, used = [], set()
    for place, code, given in uses():
        meant = codes_meant_by(code, known)
        used.update(meant)
        if not meant:
            problems.append(f"{place}: no entry {code}")
        for each in meant:
            if None not in given and (lacking := fields(known[each]) - given):
                problems.append(f"{place}: {each} needs {lacking}")
    assert problems == []
    assert known.keys() - used == set()


@pytest.fixture
def with_template(monkeypatch):
    def render(template, language, **params):
        real = messages._template
        monkeypatch.setattr(messages, "_template", lambda *a: template if "x" in a else real(*a))
        return Message("x.x", **params).render(language)

    return render


@pytest.mark.parametrize(
    ("template", "value", "english", "indonesian"),
    [
        ("{v:idr}", 1500, "Rp1.500", "Rp1.500"),
        ("{v:,.1f}", 1234.56, "1,234.6", "1.234,6"),
        ("{v:bytes}", 1536, "1.5 KiB", "1,5 KiB"),
        ("{v:duration}", 5400, "1h30m", "1 jam 30 menit"),
        ("{v}", ["a.b", "c"], "a.b, c", "a.b, c"),
        ("{v!r}", "1.5 {v}", "'1.5 {v}'", "'1.5 {v}'"),
    ],
)
def test_parameters_are_written_as_each_language_reads_them(
    with_template, template, value, english, indonesian
):
    assert with_template(template, "en", v=value) == english
    assert with_template(template, "id", v=value) == indonesian


def test_a_message_is_the_same_after_it_is_stored_or_sent():
    class Sent(BaseModel):
        message: Message

    message = sentences(Message("common.not_found", noun="job"), None, verbatim("{Kept}."))
    assert Message.from_json(json.loads(json.dumps(message.to_json()))) == message
    assert Sent.model_validate_json(Sent(message=message).model_dump_json()).message == message
    assert str(message).startswith("No such job. Check")
    assert message.render("id").startswith("job tidak ditemukan. Periksa")
    assert message.render("id").endswith(". {Kept}.")


@pytest.mark.parametrize("code", ["common.from_the_future", "../../x.y", "common.not_found"])
def test_a_message_that_this_version_cannot_write_shows_its_facts(code):
    assert Message(code, node="n1").render("id") == f"{code} {{'node': 'n1'}}"


def test_a_message_that_doubles_at_each_level_stays_small(monkeypatch):
    lookups = []
    monkeypatch.setattr(messages, "_template", lambda *entry: lookups.append(entry) or "{v}{v}")
    message = "x" * 1000
    for _ in range(12):
        message = Message("x.x", v=message)
    assert len(str(message)) <= 200_000
    assert len(lookups) == 12


def test_an_error_gives_its_message_or_its_text():
    assert message_of(ValueError(verbatim("ours"))) == verbatim("ours")
    assert message_of(OSError(2, "theirs")) == verbatim("[Errno 2] theirs")
