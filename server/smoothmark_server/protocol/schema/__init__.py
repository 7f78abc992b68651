"""The request schemas of standard clients. The server implements most fields, and the guard forwards all."""
