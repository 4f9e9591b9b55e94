"""Brings what an earlier netcarve stored up to the newest format.

To change a stored file, edit its schema, raise its format number in schemas.py, and add a function to `MIGRATIONS`.
"""

from collections.abc import Callable

from netcarve.errors import InputError
from netcarve.files import reading
from netcarve.storage import format1
from netcarve.storage.schemas import RUN_STATE, SETTINGS, FileKind
from netcarve.storage.settings_schema import Json

# The name of a kind of file and a format, to the function that converts such content to the next format.
MIGRATIONS: dict[tuple[str, int], Callable[[Json], Json]] = {
    (SETTINGS.name, 1): format1.settings,
    (RUN_STATE.name, 1): format1.run_state,
}


def migrate(kind: FileKind, content: Json, source: object = "The file") -> Json:
    """Return `content` in the newest format. Content without a "format" is in the first. Errors name `source`."""
    stored = content.get("format", 1)
    if type(stored) is not int or not 1 <= stored <= kind.format:
        raise InputError(f"{source} has format {stored!r}, and this netcarve reads up to {kind.format}. Upgrade it.")
    for number in range(stored, kind.format):
        migration = MIGRATIONS[kind.name, number]
        with reading(source):
            content = migration(content) | {"format": number + 1}
    return content
