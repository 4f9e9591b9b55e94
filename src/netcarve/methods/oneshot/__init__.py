"""The methods that train a supernet one path at a time, and then search it."""
