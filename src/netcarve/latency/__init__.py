"""Measuring how long a network takes to answer."""
