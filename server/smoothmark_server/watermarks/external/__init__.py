"""Schemes that a user defines in a file, a module or a notebook, with no packaging."""
