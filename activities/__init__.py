"""All I/O: model APIs, ACP agents, MCP servers, users' functions and blobs."""
