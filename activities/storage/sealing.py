"""Encryption with the keys of STRETTO_ENCRYPTION_KEY, and a user's own codec in the blob store."""

import asyncio
import base64
import contextlib
import hmac
import os
import ssl
from collections.abc import Coroutine
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from temporalio.api.common.v1 import Payload, Payloads
from temporalio.converter import PayloadCodec

from stretto.core.data.errors import DefinitionError
from stretto.core.wire.payloads import KEY_VARIABLE, missing_key

_SEALED, _ENCODED = b"\0stretto-key\1", b"\0stretto-codec\1"
_ID, _NONCE = 8, 12


class _Key:
    def __init__(self, text: str) -> None:
        from cryptography.hazmat.primitives.ciphers.aead import AESGCM  # slow, for those with none

        secret = b""
        with contextlib.suppress(ValueError):
            secret = base64.b64decode(
                text.strip().replace("-", "+").replace("_", "/"), validate=True
            )
        if len(secret) != 32:
            raise DefinitionError(
                f"{KEY_VARIABLE} must be 32 bytes in base64, or several such keys separated by "
                "commas, newest first. `stretto key` prints a new one."
            )
        cipher, self.naming, id = (hmac.digest(secret, use, "sha256") for use in (b"c", b"n", b"i"))
        self.cipher, self.id = AESGCM(cipher), id.hex()[:_ID]


class Sealing:
    """Writes with the newest key, and reads with any. With no key or codec it changes nothing."""

    def __init__(self) -> None:
        given = os.environ.get(KEY_VARIABLE, "").strip()
        self.keys = {key.id: key for key in map(_Key, given.split(",") if given else ())}
        self.codec: PayloadCodec | None = None
        self.loop: asyncio.AbstractEventLoop | None = None
        """The codec's, which may hold connections that work on no other."""

    @property
    def folders(self) -> list[str]:
        """Blobs that need a key or the codec lie apart, so that nobody takes them for strays."""
        return [*(f"key-{id}/" for id in self.keys), *["codec/"] * bool(self.codec), ""]

    def names(self, blob: str) -> list[str]:
        """The names that a blob may have. The first is the one to write."""
        plain = bytes.fromhex(blob.removeprefix("sha256:"))  # nothing but hex reaches a path
        hashes = [
            *(hmac.digest(key.naming, plain, "sha256") for key in self.keys.values()),
            plain,
            plain,
        ]
        pairs = zip(self.folders, hashes, strict=False)
        return [f"{folder}{each.hex()[:2]}/{each.hex()}" for folder, each in pairs]

    def encrypt(self, content: bytes) -> bytes:
        for id, key in self.keys.items():
            nonce = ssl.RAND_bytes(_NONCE)  # `os.urandom` would hand the GIL to another thread
            head = _SEALED + id.encode() + nonce
            return head + key.cipher.encrypt(nonce, content, head)
        return content

    def decrypt(self, content: bytes) -> bytes | None:
        """None if it is damaged. Raises if it needs another key."""
        size = len(_SEALED) + _ID + _NONCE
        if not content.startswith(_SEALED) or len(content) < size:
            return content
        id = content[len(_SEALED) : size - _NONCE].decode(errors="replace")
        if id not in self.keys:
            raise missing_key()
        try:
            head = content[:size]
            return self.keys[id].cipher.decrypt(head[-_NONCE:], content[size:], head)
        except Exception:  # `InvalidTag`, whose import would cost as much as the rest
            return None

    def seal(self, content: bytes) -> bytes:
        """Blocks, if there is a codec. So does `open`."""
        if self.codec:
            plain = Payload(metadata={"encoding": b"binary/plain"}, data=content)
            encoded = self._wait_for(self.codec.encode([plain]))
            content = _ENCODED + Payloads(payloads=encoded).SerializeToString()
        return self.encrypt(content)

    def open(self, sealed: bytes) -> bytes | None:
        if not (content := self.decrypt(sealed)) or not content.startswith(_ENCODED):
            return content
        if not self.codec:
            raise DefinitionError(
                "this run needs a payload codec. Give a Temporal client that has it to "
                "connect(temporal=)."
            )
        encoded = Payloads.FromString(content.removeprefix(_ENCODED)).payloads
        return self._wait_for(self.codec.decode(encoded))[0].data

    def _wait_for(self, work: Coroutine[Any, Any, list[Payload]]) -> list[Payload]:
        if self.loop and self.loop.is_running() and not asyncio._get_running_loop():
            return asyncio.run_coroutine_threadsafe(work, self.loop).result()
        with ThreadPoolExecutor(1) as thread:
            return thread.submit(asyncio.run, work).result()
