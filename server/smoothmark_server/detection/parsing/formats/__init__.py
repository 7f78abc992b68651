"""Extracting the text that a reader of a file sees, once. An empty line ends a paragraph."""
