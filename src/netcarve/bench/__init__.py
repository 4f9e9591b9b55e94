"""Scores searchers against tables of true accuracies."""
