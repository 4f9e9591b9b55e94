"""The interfaces of other projects, as thin layers on the core."""
