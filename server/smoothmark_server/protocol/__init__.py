"""The OpenAI wire protocol, shared by the API and the guard: request schemas, request rules and errors."""
