"""A whole run: its settings, its budget, its phases and its folder."""
