"""Puts the report's sections into one page that needs no other file."""

import base64
import functools
import hashlib
from importlib import resources

import jinja2

from netcarve import shell
from netcarve.report import decisions, overview
from netcarve.report.charts import printable
from netcarve.report.choices import choices
from netcarve.report.command import repeat
from netcarve.report.confusion import confusion
from netcarve.report.copies import copies
from netcarve.report.formatting import duration, plural
from netcarve.report.front import front
from netcarve.report.history import History
from netcarve.report.network import network
from netcarve.report.original import comparison
from netcarve.report.record import Record
from netcarve.report.selection import section
from netcarve.report.verdict import verdict


def _read_asset(name: str) -> str:
    return (resources.files("netcarve.report") / "templates" / name).read_text(encoding="utf-8")


@functools.cache
def _template() -> jinja2.Template:
    script = _read_asset("page.js")
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True, optimized=False
    )
    constants = {"style": _read_asset("page.css"), "script": script, "digest": digest, "plural": plural}
    return environment.from_string(_read_asset("page.html"), constants)


def render(record: Record) -> str:
    """Return the HTML of a run's report."""
    history = History(record)
    page = _template().render(
        title=overview.title(record),
        summary=overview.summary(record),
        state=_state(record, history),
        figures=[*overview.figures(record)],
        warnings=overview.warnings(record),
        original=comparison(record.result),
        selection=section(record),
        front=front(record),
        network=network(record),
        ends=(overview.shape(record), overview.outputs(record)),
        choices=choices(record),
        curves=history.curves(),
        verdict=verdict(record),
        confusion=confusion(record),
        is_part_way=bool(record.result.get("trained_on_validation")),
        charts=decisions.charts(record),
        tags=decisions.weakest_tags(record),
        misses=decisions.misses(record),
        suspects=decisions.suspects(record),
        find_suspects=record.command("inspect", "--suspects"),
        copies=copies(record),
        phases=history.phases(),
        resumed=bool(record.all("resumed")),
        memory=history.memory(),
        exports=[*overview.exports(record)],
        repeat=repeat(record),
        setup=[*overview.setup(record)],
    )
    return printable(page)


def _state(record: Record, history: History) -> tuple[str, str] | None:
    """Return what to say of a run that has no model, and the command that leads to one."""
    if not record.result:
        phase = record.last("phase").get("phase")
        reached = f" It had reached the {phase} phase, after {duration(history.seconds)}." if phase else ""
        return f"This run has not finished.{reached} If it has stopped, carry on with:", record.command("resume")
    if not record.result.get("trained", True):
        train = f"netcarve train DATA --arch {shell.quote(record.path)}"
        return "This run only searched, so it has no model. Train its architecture with:", train
    return None
