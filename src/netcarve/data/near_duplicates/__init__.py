"""Finds near-duplicates by their content: other exposures, crops, shifts, augmented copies and video frames.

`candidates` proposes a few partners for each picture, `alignment` lays a partner over it, and `verdict` decides
whether their fine detail is the same. `cell` does this for some thousand pictures, and `search` for a whole data set.
"""
