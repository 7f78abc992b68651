"""The HTTP transport, shared by the API and the guard: sockets, connection limits and request bodies."""
