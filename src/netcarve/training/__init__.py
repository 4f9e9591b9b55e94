"""Trains and evaluates one network by a recipe."""
