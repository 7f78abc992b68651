"""Every decision on which attack to run against an endpoint."""
