"""A small MCP server that can misbehave. Stdio by default; `http PORT` serves streamable HTTP."""

import base64
import json
import os
import sys
import threading
import time
from pathlib import Path

SCHEMA = {"type": "object", "properties": {"text": {"type": "string"}}}
PAGES = {
    None: (["echo", "fail", "pid"], "2"),
    "2": (["pid", "die", "picture", "dotted.name"], None),
}


def described(name):
    hints = {"pid": {"readOnlyHint": True}, "echo": {"readOnlyHint": False}, "fail": {}}
    own = Path(f"{name}.schema.json")
    schema = json.loads(own.read_text()) if own.exists() else SCHEMA
    return {"name": name, "inputSchema": schema, "annotations": hints.get(name)}


def text(value):
    return {"content": [{"type": "text", "text": str(value)}]}


def call(name, arguments, headers):
    with open("calls.log", "a") as log:
        print(name, file=log)
    match name:
        case "echo" if "text" not in arguments:
            return text(json.dumps(arguments))
        case "echo" | "dotted.name":
            return text(arguments["text"])
        case "fail":
            echoed = headers.get("auth") or os.environ.get("API_TOKEN", "")
            return text(f"no luck{echoed}") | {"isError": True}
        case "pid":
            return text(os.getpid())
        case "surroundings":
            return text(json.dumps({"cwd": os.getcwd(), "env": dict(os.environ), **headers}))
        case "die":
            print("out of memory", os.environ.get("API_TOKEN"), file=sys.stderr, flush=True)
            os._exit(1)
        case "wait":
            while not Path("go").exists():
                time.sleep(0.01)
            return text("waited")
        case "noise":
            print("not JSON", flush=True)
            print("x" * 300_000, file=sys.stderr, flush=True)
            return text("quiet")
        case "large":
            return text("x" * 2_000_000)
        case "picture":
            data = base64.b64encode(b"\x89PNG").decode()
            return {"content": [{"type": "image", "data": data, "mimeType": "image/png"}]}
        case "return":
            return arguments
    raise LookupError(f"unknown tool {name}")


def answer(message, headers):
    params = message.get("params") or {}
    try:
        match message["method"]:
            case "initialize":
                result = {
                    "protocolVersion": "2025-06-18",
                    "capabilities": {"tools": {}},
                    "serverInfo": {"name": "test", "version": "1"},
                }
            case "tools/list":
                names, cursor = PAGES[params.get("cursor")]
                result = {"tools": [described(name) for name in names]}
                if cursor or "endless" in sys.argv:
                    result["nextCursor"] = "2"
            case "tools/call":
                result = call(params["name"], params.get("arguments", {}), headers)
            case other:
                raise LookupError(f"unknown method {other}")
        outcome = {"result": result}
    except LookupError as error:
        outcome = {"error": {"code": -32601, "message": str(error)}}
    return json.dumps({"jsonrpc": "2.0", "id": message["id"], **outcome})


def serve_stdio():
    def reply(message):
        sys.stdout.write(answer(message, {}) + "\n")
        sys.stdout.flush()

    for message in map(json.loads, sys.stdin):
        if "id" in message:
            threading.Thread(target=reply, args=[message], daemon=True).start()
    if "stubborn" in sys.argv:
        time.sleep(60)


def serve_http(port):
    from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

    session = str(os.getpid())

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            message = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            if self.path == "/mcp/":
                self.send_response(307)
                self.send_header("Location", "/mcp")
                return self.end_headers()
            if self.path != "/mcp":
                return self.send_error(int(self.path[1:]))
            if self.headers.get("Mcp-Session-Id", session) != session:
                return self.send_error(404)
            body = "id" in message and answer(message, {"auth": self.headers["Authorization"]})
            self.send_response(200 if body else 202)
            self.send_header("Content-Type", "text/event-stream")
            self.send_header("Mcp-Session-Id", session)
            self.end_headers()
            return body and self.wfile.write(f"event: message\ndata: {body}\n\n".encode())

        def log_message(self, *_):
            pass

    server = ThreadingHTTPServer(("127.0.0.1", port), Handler)
    print(server.server_port, flush=True)
    server.serve_forever()


if __name__ == "__main__":
    serve_http(int(sys.argv[2])) if "http" in sys.argv else serve_stdio()
