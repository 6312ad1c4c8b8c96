"""The dashboard's own text. English is written in place, and `dashboard.po` has the Indonesian.

Text from the services needs nothing here: they translate it by `current_language`.
"""

from gettext import NullTranslations

from gardu.messages import Message, catalogue, verbatim
from gardu_server.core.translation import current_language

_ENGLISH = NullTranslations()


def translations() -> NullTranslations:
    language = current_language.get()
    return _ENGLISH if language == "en" else catalogue(language, "dashboard")


def gettext(text: str, **values: object) -> str:
    """Like `_` in a template: values fill `%(name)s`, and a percent sign is written `%%`."""
    return translations().gettext(text) % values


def error_text(text: str, **values: object) -> Message:
    """For an error that the dashboard itself raises."""
    return verbatim(gettext(text, **values))
