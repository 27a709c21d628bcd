"""Models behind an OpenAI-compatible chat server."""
