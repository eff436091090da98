"""What the real APIs refuse, after their makers' SDKs and pydantic-ai's model profiles."""
