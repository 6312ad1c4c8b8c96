"""A real OpenID provider, Django OAuth Toolkit's: `python -m … FOLDER PORT REDIRECT_URI`.

`GET /login?as=NAME` stands for its own sign-in page. The address of `unverified` is not verified.
"""

import sys

import django
from django.conf import settings
from django.core.management import call_command
from django.core.servers.basehttp import run
from django.core.wsgi import get_wsgi_application
from django.http import HttpResponse
from django.urls import include, path
from jwcrypto.jwk import JWK

CLIENT_ID, CLIENT_SECRET = "gardu", "a-secret-of-the-client"
urlpatterns = []


def validator():
    from oauth2_provider.oauth2_validators import OAuth2Validator

    class Validator(OAuth2Validator):
        def get_additional_claims(self, request):
            name = request.user.username
            return {
                "name": name,
                "email": f"{name}@example.com",
                "email_verified": name != "unverified",
            }

    return Validator


def log_in(request):
    from django.contrib.auth import get_user_model, login

    login(request, get_user_model().objects.get_or_create(username=request.GET["as"])[0])
    return HttpResponse()


def __getattr__(name):
    if name == "Validator":  # It can be made only once Django is set up.
        return validator()
    raise AttributeError(name)


def main(folder, port, redirect_uri):
    key = JWK.generate(kty="RSA", size=2048).export_to_pem(private_key=True, password=None)
    parts = "auth", "contenttypes", "sessions"
    settings.configure(
        SECRET_KEY="for tests",
        ALLOWED_HOSTS=["127.0.0.1"],
        ROOT_URLCONF=__name__,
        DATABASES={"default": {"ENGINE": "django.db.backends.sqlite3", "NAME": f"{folder}/db"}},
        INSTALLED_APPS=[*(f"django.contrib.{part}" for part in parts), "oauth2_provider"],
        MIDDLEWARE=[
            "django.contrib.sessions.middleware.SessionMiddleware",
            "django.contrib.auth.middleware.AuthenticationMiddleware",
        ],
        OAUTH2_PROVIDER={
            "OIDC_ENABLED": True,
            "OIDC_RSA_PRIVATE_KEY": key.decode(),
            "OAUTH2_VALIDATOR_CLASS": f"{__name__}.Validator",
            "SCOPES": dict.fromkeys(("openid", "email", "profile"), ""),
            "PKCE_REQUIRED": True,
        },
    )
    django.setup()
    from oauth2_provider.models import Application

    urlpatterns.extend([path("login", log_in), path("o/", include("oauth2_provider.urls"))])
    call_command("migrate", verbosity=0)
    Application.objects.create(
        client_id=CLIENT_ID,
        client_secret=CLIENT_SECRET,
        hash_client_secret=False,
        client_type="confidential",
        authorization_grant_type="authorization-code",
        algorithm="RS256",
        redirect_uris=redirect_uri,
        skip_authorization=True,
    )
    run("127.0.0.1", int(port), get_wsgi_application(), threading=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
