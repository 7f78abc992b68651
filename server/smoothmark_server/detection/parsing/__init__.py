"""Reading files, and normalizing and tokenizing their text."""
