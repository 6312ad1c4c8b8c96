"""What reaches the server from a form or a program is taken as typed, or refused."""

from gardu_server.identity import secrets
from tests.support.recovery import on_sqlite

pytestmark = on_sqlite


def test_a_secret_from_the_form_is_the_one_that_the_cli_stores(world, browser, customer):
    for name, typed in ("A", " hf_abc\r\n"), ("B", "-key-\r\n body\r\n"):
        browser.send("/secrets", "new", _secret_name=name, value=typed)

    def stored(tx):
        return secrets.reveal(
            tx, customer.org_id, secrets.sealed_copies(tx, customer.org_id, ["A", "B"])
        )

    assert world.write(stored) == {"A": "hf_abc", "B": "-key-\n body\n"}


def test_a_stray_byte_in_a_body_or_a_form_stores_nothing(browser, customer):
    answer = customer.http.put("/v1/secrets/A", content=b'{\n"value": "caf\xc3\xa9 \x92"}')
    assert (answer.status_code, "not UTF-8 on line 2" in answer.text) == (422, True)
    form = browser.get("/secrets").form("new")
    body = f"_csrf={form['_csrf']}&_do=PUT+/v1/secrets/A&value=caf%E9s"
    assert browser.http.post("/secrets", content=body).status_code == 422
    assert list(customer.client.secrets()) == []


def test_what_would_be_misread_is_refused_at_submission(customer):
    refusals = {
        "requirements.txt": "so the job needs 'code'",
        "numpy, pyproject.toml": "so the job needs 'code'",
        "setup.py": "write '.' to install it",
        "conda/environment.yml": "is not a file that pip reads",
        "poetry.lock": "is not a file that pip reads",
        "uv.lock": "so the job needs 'code'",
    }
    for typed, problem in refusals.items():
        answer = customer.http.post("/v1/jobs", json={"command": "x", "requirements": [typed]})
        assert (answer.status_code, problem in answer.json()["detail"]) == (422, True)
    answer = customer.http.post("/v1/jobs", json={"command": ["./setup.sh", "python a.py"]})
    assert "may be a second command" in answer.json()["detail"]
    assert list(customer.client.jobs()) == []
