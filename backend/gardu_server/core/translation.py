"""The language of the request that is being answered."""

from contextvars import ContextVar

from gardu.messages import Language, Message

# From `Accept-Language` in the API, and from the viewer's choice in the dashboard.
current_language = ContextVar[Language]("current_language", default="en")


def translate(message: Message) -> str:
    return message.render(current_language.get())
