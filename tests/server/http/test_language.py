from unittest.mock import Mock

import pytest
from sqlalchemy.exc import OperationalError

from gardu_server.http.language import negotiate
from gardu_server.identity import accounts

INDONESIAN = {"Accept-Language": "id-ID,id;q=0.9,en;q=0.8"}


@pytest.mark.parametrize(
    ("header", "language"),
    [
        ("", "en"),
        ("*", "en"),
        ("fr", "en"),
        (";q=,,é", "en"),
        ("id", "id"),
        ("ID-id", "id"),
        ("id, en", "id"),
        ("en-GB, id", "en"),
        ("id-ID, en;q=0.5", "id"),
        ("en;q=0.4, id;q=0.6", "id"),
        ("jv, id;q=0.8, en;q=0.1", "id"),
        ("id;q=0", "en"),
    ],
)
def test_the_best_known_language_wins(header, language):
    assert negotiate(header) == language


def test_problems_are_in_the_language_asked_for_and_keep_their_codes(world):
    http = world.customer().http
    for method, url, body, english, indonesian in [
        ("GET", "/v1/nowhere", None, "Not Found. The routes", "Tidak ditemukan. Daftar rute"),
        ("PUT", "/v1/me", None, "Method Not Allowed.", "Metode tidak diizinkan."),
        ("DELETE", "/v1/keys/k", None, "No such key.", "tidak ditemukan"),
        ("POST", "/v1/projects", "{", "body: is not JSON", "body: bukan JSON"),
        ("POST", "/v1/projects", "{}", "name: is required", "name: wajib diisi"),
    ]:
        plain = http.request(method, url, content=body)
        asked = http.request(method, url, content=body, headers=INDONESIAN)
        assert english in plain.json()["detail"]
        assert indonesian in asked.json()["detail"]
        assert asked.json()["code"] == plain.json()["code"]
        assert [answer.headers["Content-Language"] for answer in (plain, asked)] == ["en", "id"]
        assert asked.headers["Vary"] == "Accept-Language"
    assert asked.json()["errors"] == [{"field": "name", "message": "wajib diisi"}]


def test_a_failure_of_the_server_has_the_language_and_a_request_id(world, monkeypatch):
    http = world.customer().http
    for error, status, detail in [
        (OperationalError("SELECT", None, Exception()), 503, "Basis data tidak merespons."),
        (KeyError("a fault"), 500, "Terjadi kesalahan di server."),
    ]:
        monkeypatch.setattr(accounts, "identify", Mock(side_effect=error))
        answer = http.get("/v1/me", headers=INDONESIAN)
        assert (answer.status_code, answer.headers["Content-Language"]) == (status, "id")
        assert answer.json()["detail"].startswith(detail)
        assert answer.headers["X-Request-Id"]


def test_a_log_is_not_labelled_with_a_language(world):
    customer = world.customer()
    answer = customer.http.get(f"/v1/jobs/{customer.submit()}/logs", headers=INDONESIAN)
    assert (answer.status_code, answer.headers.get("Content-Language")) == (200, None)
