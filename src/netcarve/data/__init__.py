"""Labelled pictures: reading them, splitting them, and serving them in augmented batches."""
