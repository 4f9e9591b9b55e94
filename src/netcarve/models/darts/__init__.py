"""The DARTS cell space, its genotypes, and the networks that are built from them."""
