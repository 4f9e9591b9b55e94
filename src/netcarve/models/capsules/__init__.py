"""Capsule networks (Sabour, Frosst and Hinton, 2017), and a space of them."""
