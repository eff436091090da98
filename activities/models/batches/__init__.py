"""OpenAI's and Anthropic's batch APIs, and what is kept so that no request is submitted twice."""
