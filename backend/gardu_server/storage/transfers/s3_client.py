"""boto3 for a customer's bucket: with the customer's key alone, and through `Connections`."""

import io
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import IO, Any

import httpx

from gardu.messages import Message
from gardu_server.storage.transfers import connections, errors
from gardu_server.storage.transfers.connections import Connections
from gardu_server.storage.transfers.credentials import S3Key
from gardu_server.storage.transfers.requests import Options

_PIECE_BYTES = 2**16
# So that botocore reads none of the server's own profiles.
_NO_OWN_CONFIGURATION = {
    "profile": (None, None, None, None),
    "config_file": (None, None, os.devnull, None),
    "credentials_file": (None, None, os.devnull, None),
}


class S3Client:
    def __init__(
        self,
        way_out: Connections,
        options: Options,
        key: S3Key | None,
        on_sent: Callable[[int], None],
    ) -> None:
        import botocore.session  # Slow to import, and most workers never need it.
        from botocore.config import Config

        self._way_out, self._on_sent = way_out, on_sent
        config = Config(
            signature_version="s3v4" if key else botocore.UNSIGNED,
            retries={"mode": "standard", "total_max_attempts": 1},  # The transfer tries again.
            s3={"addressing_style": "path" if options.endpoint else "auto"},
            ignore_configured_endpoint_urls=True,
            defaults_mode="standard",
            # Many S3-compatible servers refuse the trailing checksums that are the default.
            request_checksum_calculation="when_required",
            response_checksum_validation="when_required",
        )
        with self._as_failed(options.endpoint or "S3", ""):
            self._client = botocore.session.Session(_NO_OWN_CONFIGURATION).create_client(
                "s3",
                endpoint_url=options.endpoint,
                region_name=options.region or "us-east-1",
                aws_access_key_id=key and key.key_id,
                aws_secret_access_key=key and key.secret_key,
                aws_session_token=key and key.session_token,
                config=config,
            )
        self._client.meta.events.register("before-send.s3", self._send)
        self.host = httpx.URL(self._client.meta.endpoint_url).host

    def call(self, operation: str, **parameters: object) -> dict[str, Any]:
        name = parameters.get("Key") or parameters.get("Prefix") or ""
        with self._as_failed(self.host, f"s3://{parameters['Bucket']}/{name}"):
            return dict(getattr(self._client, operation)(**parameters))

    def pieces_of(self, body: IO[bytes], name: str) -> Iterator[bytes]:
        """Of the `Body` of `get_object`."""
        with self._as_failed(self.host, name):
            yield from iter(partial(body.read, _PIECE_BYTES), b"")

    def _send(self, request: Any, **_: object) -> object:
        """botocore takes this event's answer in place of making a connection of its own."""
        from botocore.awsrequest import AWSResponse

        headers = {
            name.lower(): value.decode() if isinstance(value, bytes) else value
            for name, value in request.headers.items()
            if name.lower() != "expect"
        }
        content = self._counted(request.body) if request.body else None
        response = self._way_out.send(request.method, httpx.URL(request.url), headers, content)
        return AWSResponse(request.url, response.status_code, response.headers, _Body(response))

    def _counted(self, body: Any) -> Iterator[bytes]:
        body = body.encode() if isinstance(body, str) else body
        file = io.BytesIO(body) if isinstance(body, bytes) else body
        while piece := file.read(_PIECE_BYTES):
            self._on_sent(len(piece))
            yield piece

    @contextmanager
    def _as_failed(self, host: str, name: str) -> Iterator[None]:
        from botocore import exceptions
        from botocore.parsers import ResponseParserError

        try:
            yield
        except exceptions.ClientError as error:
            status = error.response["ResponseMetadata"]["HTTPStatusCode"]
            code = str(error.response.get("Error", {}).get("Code") or "")
            raise errors.of_status(status, host, name, "" if code.isdigit() else code) from None
        except exceptions.FlexibleChecksumError:
            raise errors.damaged(name) from None
        except exceptions.IncompleteReadError as error:
            why = type(error).__name__
            message = Message("transfers.connection_failed", host=host, why=why)
            raise errors.Interrupted(message) from None
        except (exceptions.BotoCoreError, ResponseParserError, ValueError):
            raise errors.not_understood(host) from None


class _Body:
    """What botocore needs of a response's body."""

    def __init__(self, response: httpx.Response) -> None:
        self._response, self._pieces = response, connections.pieces_of(response)

    def stream(self) -> Iterator[bytes]:
        yield connections.document_of(self._response)

    def read(self, _: int | None = None) -> bytes:
        """As much as has arrived, which is all that `S3Client.pieces_of` asks for."""
        return next(filter(None, self._pieces), b"")

    def close(self) -> None:
        self._response.close()
