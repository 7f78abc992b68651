"""The key file: its records, its storage, the selection of watermarks to detect, and key management."""
