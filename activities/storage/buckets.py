"""A blob store on S3, Google Cloud Storage or Azure. Credentials come from the environment."""

import contextlib
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any
from urllib.parse import urlsplit

from obstore import exceptions
from obstore.store import from_url

from stretto.activities.storage.stores import StoreFailed
from stretto.core.data.errors import DefinitionError
from stretto.core.data.secrets import Secrets

_PROVIDERS = {"s3": "AWS", "gs": "GOOGLE", "az": "AZURE", "abfs": "AZURE", "abfss": "AZURE"}
# The stock limit of 30 s for a whole request would cut off a large download.
_TIMEOUTS = {"connect_timeout": "5s", "read_timeout": "30s", "timeout": "15m"}
_CLIENT_OPTIONS = (*_TIMEOUTS, "allow_http", "proxy_url", "proxy_ca_certificate", "proxy_excludes")
# `Blobs` does the waiting, where it can be cancelled.
_RETRIES: Any = {"max_retries": 2, "retry_timeout": timedelta(seconds=5)}
_REFUSALS = (exceptions.PermissionDeniedError, exceptions.UnauthenticatedError, FileNotFoundError)
_WRONG = {
    "BadScheme": "its endpoint is plain HTTP, which needs AWS_ALLOW_HTTP=true or the like",
    "BareRedirect|AuthorizationHeaderMalformed": "it is in another region than AWS_REGION says",
    "<Code>(InvalidBucketName|InvalidResourceName|InvalidToken|UserProjectMissing)<": "",
}
"""Settings that obstore reports as it does an outage, although no waiting mends them."""


class Bucket:
    remote, write_gap = True, 1.05  # Cloud Storage and R2 refuse more than one write a second

    def __init__(self, url: str) -> None:
        parts = urlsplit(url)
        if parts.query or ":" in url.partition("://")[2].rpartition("@")[0]:
            raise DefinitionError(
                "the blob store's URL holds credentials or options. Give only the bucket and "
                "folder, and set the rest in the provider's variables, such as AWS_ACCESS_KEY_ID."
            )
        if parts.scheme not in _PROVIDERS or not parts.netloc:
            raise DefinitionError(
                f'a blob store can\'t be at "{url}". Give a folder, s3://bucket/folder, '
                "gs://bucket/folder or az://container/folder."
            )
        self.location = url
        # Once it is given any client option, obstore reads none from the environment.
        options: Any = dict(_TIMEOUTS)
        for option in _CLIENT_OPTIONS:
            if given := os.environ.get(f"{_PROVIDERS[parts.scheme]}_{option.upper()}"):
                options[option] = given
        with self._reported():
            self._objects = from_url(url, client_options=options, retry_config=_RETRIES)

    def read(self, key: str) -> bytes | None:
        with self._reported():
            try:
                return bytes(self._objects.get(key).bytes())
            except FileNotFoundError as error:
                if "NoSuchBucket" in str(error) or "ContainerNotFound" in str(error):
                    raise
                return None

    def write(self, key: str, content: bytes, *, durably: bool) -> None:
        with self._reported():
            self._objects.put(key, content, max_concurrency=4)

    def list(self, prefix: str) -> dict[str, float]:
        with self._reported():
            pages = self._objects.list(prefix, chunk_size=1000)
            return {o["path"]: o["last_modified"].timestamp() for page in pages for o in page}

    def remove(self, key: str, *, unused_since: float | None = None) -> bool:
        with self._reported(), contextlib.suppress(FileNotFoundError):
            if unused_since and self._objects.head(key)["last_modified"].timestamp() > unused_since:
                return False
            self._objects.delete(key)
        return True

    @contextmanager
    def _reported(self) -> Iterator[None]:
        try:
            yield
        except (exceptions.BaseError, OSError, ValueError) as error:
            # A query may hold a signature, and a response's body may quote the request.
            said = re.sub(r"\?\S+", "", str(error).partition("\n\nDebug source")[0])
            code = re.search(r"<Code>(\w+)</Code>", str(error))
            cause = " ".join(said.partition("<")[0].split()) + (f" {code[1]}" if code else "")
            cause = Secrets().scrub_error(cause)[:500]
            wrong = next((why for sign, why in _WRONG.items() if re.search(sign, str(error))), None)
            cause, passing = wrong or cause, wrong is None and not isinstance(error, _REFUSALS)
            raise StoreFailed(self.location, cause, passing=passing) from None
