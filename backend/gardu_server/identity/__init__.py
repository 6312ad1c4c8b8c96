"""Organisations, projects, members, roles, API keys, sign-in, secrets and the audit log."""

PUBLIC_MODULES = (
    *("auth", "permissions", "accounts", "keys", "users", "audit", "secrets", "routes"),
    *("login.sign_in", "login.sso", "login.passwords", "login.two_factor", "login.links"),
    *("login.invitations", "login.emails", "login.flashes"),
)
