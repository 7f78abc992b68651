"""Code that the server, the attacker and the audit share."""
