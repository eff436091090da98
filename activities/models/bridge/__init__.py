"""The models `pydantic-ai:<its model name>`. Importing this imports that library."""
