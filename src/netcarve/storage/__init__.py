"""The JSON files that netcarve stores: their schemas, their migrations, and one reader and one writer for them all."""

from netcarve.storage.access import checked, read, write
from netcarve.storage.migrations import migrate

__all__ = ["checked", "migrate", "read", "write"]
