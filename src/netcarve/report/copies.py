"""Some groups of near-duplicates, for a person to judge."""

from typing import NamedTuple

from netcarve.report.data_uris import require_data_uri
from netcarve.report.record import Record


class Group(NamedTuple):
    label: str
    size: int
    members: list[tuple[str, str]]  # each picture, with its split


class Copies(NamedTuple):
    summary: str
    groups: list[Group]


def copies(record: Record) -> Copies | None:
    groups = []
    for group in record.diagnosis.get("groups", ()):
        members = [(require_data_uri(member["picture"]), member["split"]) for member in group["members"]]
        groups.append(
            Group(
                record.classes[group["label"]] if group.get("name") is None else group["name"], group["size"], members
            )
        )
    counts = dict(record.settings["data"].get("description", ())).get("copies")
    return Copies(f"{counts[0].upper()}{counts[1:]}." if counts else "", groups) if groups else None
