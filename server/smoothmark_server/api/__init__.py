"""The OpenAI-style API: routes, request admission, responses and accounts."""
