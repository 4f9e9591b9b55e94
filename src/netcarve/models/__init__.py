"""Search spaces and fixed networks."""
