"""Everything that is shown to a person. The layers below only emit events."""
