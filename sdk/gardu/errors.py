"""The errors that Gardu raises."""

from gardu.messages import Message


class GarduError(Exception):
    """The base of every error that Gardu raises on purpose."""


class InputError(GarduError, ValueError):
    """A spec, file or value that cannot be used. Nothing was changed."""


class FieldError(InputError):
    """A problem with one field, named by its dotted path. An empty path is the whole input.

    Raised in a model's validator, the path is taken as relative to that model.
    """

    def __init__(self, field: str, problem: Message) -> None:
        named = Message("common.field_problem", field=field, problem=problem)
        super().__init__(named if field else problem)
        self.field, self.problem = field, problem

    def within(self, parent: str) -> "FieldError":
        return FieldError(".".join(filter(None, (parent, self.field))), self.problem)


class ServerUnreachable(GarduError):
    """The server did not answer."""


class ApiError(GarduError):
    """The server refused a request. `code` is stable and `detail` says what to do."""

    def __init__(self, status: int, code: str, detail: str | Message) -> None:
        super().__init__(detail)
        self.status = status
        self.code = code
        self.detail = str(detail)
