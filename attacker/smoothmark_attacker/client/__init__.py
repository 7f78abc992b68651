"""The HTTP client: requests, the request log, the replay cache, server dialects and capability discovery."""
