"""The base of every table."""

import json
from contextlib import suppress
from datetime import UTC, datetime
from functools import lru_cache
from typing import Annotated, Any, ClassVar

from sqlalchemy import JSON, BigInteger, DateTime, Dialect, MetaData, Text, TypeDecorator
from sqlalchemy.orm import DeclarativeBase, mapped_column

from gardu.messages import Message, verbatim


class UtcDateTime(TypeDecorator[datetime]):
    """Aware and in UTC on both databases; SQLite keeps no zone."""

    impl = DateTime(timezone=True)
    cache_ok = True

    def process_bind_param(self, value: datetime | None, dialect: Dialect) -> datetime | None:
        return value and value.astimezone(UTC)

    def process_result_value(self, value: datetime | None, dialect: Dialect) -> datetime | None:
        return value and (value.astimezone(UTC) if value.tzinfo else value.replace(tzinfo=UTC))


class MessageText(TypeDecorator[Message]):
    """A message as JSON in a text column. Release 0.1.0 stored English, which shows as it is."""

    impl = Text
    cache_ok = True

    def process_bind_param(self, value: Message | None, dialect: Dialect) -> str | None:
        return None if value is None else json.dumps({"message": value.to_json()})

    def process_result_value(self, value: str | None, dialect: Dialect) -> Message | None:
        return None if value is None else _read_message(value)


@lru_cache(maxsize=1024)  # Each pass of the scheduler reads the same few for thousands of jobs.
def _read_message(text: str) -> Message:
    if text.startswith('{"message": {"code": '):
        with suppress(ValueError, KeyError, TypeError):  # An old note may begin in the same way.
            return Message.from_json(json.loads(text)["message"])
    return verbatim(text)


Key = Annotated[str, mapped_column(primary_key=True)]
Json = Annotated[dict[str, Any], mapped_column(JSON(none_as_null=True))]


class Table(DeclarativeBase):
    metadata = MetaData(
        naming_convention={
            "pk": "pk_%(table_name)s",
            "fk": "fk_%(table_name)s_%(column_0_name)s",
            "uq": "uq_%(table_name)s_%(column_0_N_name)s",
            "ix": "ix_%(table_name)s_%(column_0_N_name)s",
            "ck": "ck_%(table_name)s_%(constraint_name)s",
        }
    )
    type_annotation_map: ClassVar = {
        str: Text,
        int: BigInteger,
        datetime: UtcDateTime,
        Message: MessageText,
    }
