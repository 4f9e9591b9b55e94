"""Measuring and predicting how long a network takes to answer for one picture."""
