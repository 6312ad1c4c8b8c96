"""What the client raises."""


class GarduError(Exception):
    """The base of every error that Gardu raises on purpose."""


class InputError(GarduError, ValueError):
    """A spec, file or value that cannot be used. Nothing was changed."""


class ServerUnreachable(GarduError):
    """The server did not answer."""


class ApiError(GarduError):
    """The server refused a request. `code` is stable and `detail` says what to do."""

    def __init__(self, status: int, code: str, detail: str) -> None:
        super().__init__(detail)
        self.status = status
        self.code = code
        self.detail = detail
