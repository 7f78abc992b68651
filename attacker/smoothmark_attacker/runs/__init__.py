"""Output directories, checkpoints, endpoint change detection, and the generation and extraction loops."""
