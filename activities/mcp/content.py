"""An MCP tool's result as text and files."""

import base64
import json
import mimetypes
import re
from urllib.parse import unquote

from mcp import types

from stretto.activities.runtime.call import Call
from stretto.core.data.errors import StepError
from stretto.core.data.files import File
from stretto.core.data.plain import Json, as_text, blob_id
from stretto.core.wire.calls import Returned


async def returned(result: types.CallToolResult, call: Call) -> Returned:
    secrets = call.services.secrets
    texts: list[str] = []
    files: list[File] = []
    for block in result.content:
        match block:
            case types.TextContent():
                texts.append(block.text)
            case types.ResourceLink():
                texts.append(f"{block.name}: {block.uri} {block.description or ''}".rstrip())
            case types.ImageContent() | types.AudioContent():
                files.append(_file(block.type, _decoded(block.data), block.mime_type))
            case types.EmbeddedResource(resource=types.TextResourceContents() as text):
                content = secrets.scrub(text.text).encode()
                files.append(
                    _file(secrets.scrub(text.uri), content, text.mime_type or "text/plain")
                )
            case types.EmbeddedResource(resource=types.BlobResourceContents() as blob):
                files.append(_file(secrets.scrub(blob.uri), _decoded(blob.blob), blob.mime_type))
    if result.structured_content is not None and not _is_repeated(result):
        texts.append(as_text(result.structured_content))
    if result.is_error:
        raise StepError(
            secrets.scrub_error("\n".join(texts)) or "the tool failed without a reason."
        )
    texts += [f"{file.path} is attached." for file in files]
    stored = [await call.store(file) for file in files]
    return Returned(output=secrets.scrub("\n".join(texts)), files=stored)


def _is_repeated(result: types.CallToolResult) -> bool:
    """Whether the content blocks hold all that the structured content does."""
    texts = [block.text for block in result.content if isinstance(block, types.TextContent)]
    values = [_parsed(text) for text in texts]
    match data := result.structured_content:
        case {"result": inner} | {"content": inner} if len(data) == 1 and result.content:
            # How the official libraries and servers wrap what is no object.
            blocks = [b.model_dump(by_alias=True, exclude_none=True) for b in result.content]
            return data in values or inner in (*texts, *values, texts, values, blocks)
    return data in values


def _parsed(text: str) -> Json:
    try:
        return json.loads(text)
    except ValueError, RecursionError:
        return text


def _decoded(data: str) -> bytes:
    try:
        return base64.b64decode(data)
    except ValueError:
        raise StepError("the tool ran, but a file in its result is not base64.") from None


def _file(uri: str, content: bytes, media_type: str | None) -> File:
    """In a folder named by its content, so that two results never claim one path."""
    last = unquote(uri.partition("?")[0]).rstrip("/").rpartition("/")[2]
    name = re.sub(r"[^\w.-]+", "-", last)[-50:].strip(".-") or "resource"
    if "." not in name:
        name += mimetypes.guess_extension(media_type or "") or ""
    return File.from_bytes(f"{blob_id(content)[-8:]}/{name}", content, media_type)
