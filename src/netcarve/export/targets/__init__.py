"""The formats that a model can be deployed in, one to a file."""
