"""The domain below which services and notebooks have their origins."""

import pytest
from pydantic import ValidationError

from gardu_server.core import origins
from gardu_server.core.settings import Settings


@pytest.mark.parametrize(
    ("public_url", "domain", "problem"),
    [
        (None, "apps.example", "needs GARDU_PUBLIC_URL"),
        ("http://gardu.example", "apps.example", "needs an https://"),
        ("https://gardu.example.com", "example.com", "must not have the dashboard's host"),
        ("https://gardu.example", "https://apps.example", "no scheme or port"),
        ("https://gardu.example", "10.0.0.1", "must be a domain"),
    ],
)
def test_a_domain_that_could_not_keep_origins_apart_is_refused(public_url, domain, problem):
    with pytest.raises(ValidationError, match=problem):
        Settings(public_url=public_url, app_domain=domain)


def test_an_origin_has_the_dashboards_scheme_and_any_unusual_port():
    def origin(public_url):
        settings = Settings(public_url=public_url, app_domain=" *.Apps.Example. ")
        return origins.origin_of(settings, "end_1")

    assert origin("https://gardu.example:443") == "https://end-1.apps.example"
    assert origin("https://gardu.example:8443") == "https://end-1.apps.example:8443"
