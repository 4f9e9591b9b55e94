"""The commands other than search and train, one to a file."""
