"""Organisations, projects, members, roles, API keys, sign-in, secrets and the audit log."""

PUBLIC_MODULES = (
    "accounts",
    "audit",
    "auth",
    "idempotency",
    "keys",
    "login.flashes",
    "login.invitations",
    "login.links",
    "login.passwords",
    "login.sign_in",
    "login.sso",
    "login.two_factor",
    "permissions",
    "routes",
    "secrets",
    "users",
)
