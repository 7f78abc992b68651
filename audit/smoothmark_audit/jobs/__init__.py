"""A job is one source in one scenario: a unit of work that runs on any worker, and whose record is cached."""
