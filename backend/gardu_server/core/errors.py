"""Refusals that a caller can act on. The API turns each into an RFC 9457 problem."""

from gardu.errors import ApiError
from gardu.messages import Message


class Refusal(ApiError):
    STATUS: int
    CODE: str
    RETRY_SECONDS: int | None = None

    def __init__(self, message: Message, *, code: str | None = None) -> None:
        super().__init__(self.STATUS, code or self.CODE, message)
        self.message = message


class Unauthenticated(Refusal):
    STATUS, CODE = 401, "unauthenticated"


class InsufficientFunds(Refusal):
    STATUS, CODE = 402, "insufficient_funds"


class BudgetExceeded(Refusal):
    STATUS, CODE = 402, "budget_exceeded"


class Suspended(Refusal):
    STATUS, CODE = 403, "suspended"


class Forbidden(Refusal):
    STATUS, CODE = 403, "forbidden"


class QuotaExceeded(Refusal):
    STATUS, CODE = 403, "quota_exceeded"


class NotFound(Refusal):
    STATUS, CODE = 404, "not_found"

    def __init__(self, noun: Message) -> None:
        super().__init__(Message("common.not_found", noun=noun))


class Conflict(Refusal):
    STATUS, CODE = 409, "conflict"


class TooLarge(Refusal):
    STATUS, CODE = 413, "too_large"


class TooMany(Refusal):
    STATUS, CODE = 429, "too_many_requests"


class RateLimited(Refusal):
    STATUS, CODE, RETRY_SECONDS = 429, "rate_limited", 1


class Unavailable(Refusal):
    STATUS, CODE, RETRY_SECONDS = 503, "unavailable", 2


class Invalid(Refusal):
    STATUS, CODE = 422, "invalid"

    def __init__(self, field: str, problem: Message, *, code: str | None = None) -> None:
        super().__init__(Message("common.field_problem", field=field, problem=problem), code=code)
        self.field = field
        self.problem = problem
