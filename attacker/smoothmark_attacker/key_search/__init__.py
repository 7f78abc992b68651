"""Recover the key of a published green-list scheme, whose PRNG uses only 32 bits of its seed."""
