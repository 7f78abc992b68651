"""The audit runs a server and an attacker, and scores their texts with the key. Its entry point is `api`."""
