"""The tool through which a model behind an API delivers an agent's `outputs`."""

from stretto.activities.runtime.call import Call
from stretto.core.data.files import File
from stretto.core.wire.turns import WRITE_FILE, ToolRequest, ToolSpec


def write_file_tool(outputs: list[str]) -> ToolSpec:
    return ToolSpec(
        name=WRITE_FILE,
        description=f"Save a file. Before you finish, save each of: {', '.join(outputs)}.",
        parameters={
            "type": "object",
            "properties": {
                "path": {"type": "string", "enum": outputs},
                "content": {"type": "string", "description": "The whole text of the file."},
            },
            "required": ["path", "content"],
            "additionalProperties": False,
        },
    )


async def save_files(
    requests: list[ToolRequest], outputs: list[str], call: Call
) -> tuple[list[ToolRequest], list[File]]:
    """Stores what the model wrote. The requests come back without it, to keep history small."""
    lean: list[ToolRequest] = []
    files: dict[str, File] = {}
    for request in requests:
        if request.name == WRITE_FILE and not request.problem:
            path, content = request.arguments.get("path"), request.arguments.get("content")
            problem = None
            if path not in outputs:
                problem = f"path: must be one of {', '.join(outputs)}"
            elif not isinstance(content, str):
                problem = "content: must be a string"
            else:
                file = File.from_text(path, content)
                files[path] = await call.store(file)
            request = request.model_copy(update={"arguments": {"path": path}, "problem": problem})
        lean.append(request)
    return lean, list(files.values())
