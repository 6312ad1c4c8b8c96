import pytest

from tests.support.stacks import Embedded, Separate

SETTINGS = {"hold_seconds": 5, "max_log_bytes": 2**21, "max_output_bytes": 2**23}


@pytest.fixture(scope="module", autouse=True)
def _no_certificates():
    """Nothing here speaks TLS, and each client would load a whole file of certificates."""
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("SSL_CERT_FILE", raising=False)
        patch.setenv("SSL_CERT_DIR", "/nonexistent")
        yield


@pytest.fixture(scope="module", params=["embedded", "separate"])
def stack(request, tmp_path_factory):
    """Each set-up, with two nodes of two slots, started as a user starts it."""
    folder = tmp_path_factory.mktemp(request.param)
    if request.param == "embedded":
        made = Embedded(folder, **SETTINGS)
    else:
        made = Separate(folder, request.getfixturevalue("postgres"), **SETTINGS)
    made.is_cold = True
    with made:
        yield made
        made.assert_sound()


@pytest.fixture(scope="module")
def embedded(tmp_path_factory):
    with Embedded(tmp_path_factory.mktemp("embedded"), **SETTINGS) as made:
        yield made
        made.assert_sound()
