"""Writes a trained network as a folder that runs without netcarve, and reads it back."""
