"""Schemas, migrations, and the one reader and writer."""

import json
from pathlib import Path

import pytest

from netcarve import InputError, NetcarveError, storage
from netcarve.latency import timing
from netcarve.space import Architecture
from netcarve.storage import migrations, schemas
from netcarve.storage.schemas import MEASUREMENT, RESULT, SETTINGS, FileKind

FILES = {
    "settings.json": SETTINGS,
    "result.json": RESULT,
    "architecture.json": schemas.ARCHITECTURE,
    "diagnosis.json": schemas.DIAGNOSIS,
    "model/model.json": schemas.MODEL,
    "model/graph.json": schemas.GRAPH,
}
COPY = Path("copy.json")


@pytest.mark.parametrize("name", FILES)
def test_a_file_that_is_read_and_written_again_is_the_same(name, finished):
    storage.write(COPY, FILES[name], storage.read(finished.path / name, FILES[name]))
    assert COPY.read_bytes() == (finished.path / name).read_bytes()


def test_open_keys_and_undecodable_names_are_kept(finished):
    result = finished.result | {"own": {"a": [1]}, "classes": ["caf\udce9"], "architecture": {"\udce9": 1}}
    storage.write(COPY, RESULT, result)
    assert storage.read(COPY, RESULT) == result


@pytest.mark.parametrize(
    ("damage", "field"), [({"macs": "many"}, r"\$\.macs"), ({"accuracy": {"validation": 1}}, r"`test`.*\$\.accuracy")]
)
def test_the_error_for_a_damaged_file_names_the_field(damage, field, finished):
    COPY.write_text(json.dumps(finished.result | damage))
    with pytest.raises(InputError, match=rf"copy\.json is damaged .*{field}"):
        storage.read(COPY, RESULT)


def test_settings_with_an_unknown_key_are_not_written(finished):
    settings = storage.read(finished.path / "settings.json", SETTINGS)
    settings["data"]["colour"] = "red"
    with pytest.raises(NetcarveError, match=r"colour.*This is a bug"):
        storage.write(COPY, SETTINGS, settings)
    assert not COPY.exists()


@pytest.mark.parametrize("number", [99, 0, "1", None])
def test_an_unknown_format_is_refused(number):
    with pytest.raises(InputError, match="reads up to 1"):
        storage.checked({"format": number, "ms": 1}, MEASUREMENT, "It")


def test_migrations_run_in_order_before_validation(monkeypatch):
    kind = MEASUREMENT._replace(format=3)
    monkeypatch.setitem(migrations.MIGRATIONS, (kind.name, 1), lambda old: {"seconds": 60 * old["minutes"]})
    monkeypatch.setitem(migrations.MIGRATIONS, (kind.name, 2), lambda old: {"ms": 1000 * old["seconds"]})
    for content in ({"minutes": 1}, {"format": 2, "seconds": 60}, {"format": 3, "ms": 60_000}):
        assert storage.checked(content, kind, "It") == {"format": 3, "ms": 60_000}
    with pytest.raises(InputError, match="It is damaged"):
        storage.checked({"hours": 1}, kind, "It")


def test_every_earlier_format_has_a_migration():
    kinds = [kind for kind in vars(schemas).values() if isinstance(kind, FileKind)]
    assert set(migrations.MIGRATIONS) == {(kind.name, number) for kind in kinds for number in range(1, kind.format)}
    assert schemas.LATENCY_TABLE.format == timing.FORMAT


def test_a_bare_architecture_may_use_any_label():
    values = {"format": "wide", "choices": 3, "classes": [True, False]}
    COPY.write_text(json.dumps(values))
    assert Architecture.load(COPY) == Architecture(values)
