"""Tags and numbers, in the forms in which people store them."""

import io
import json
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from support import shapes, write_folders

from netcarve import InputError
from netcarve.data.copies import find_copies
from netcarve.data.read_options import ReadOptions
from netcarve.data.sources import read_source
from netcarve.data.splits import make_splits
from netcarve.data.targets import number_in, tags_in

TAGS = [["cat"], ["cat", "dog"], [], ["dog", "owl"], ["cat", "dog", "owl"], ["owl"]]
NUMBERS = [0.5, 1234.5, -3, 2.125, 0, 7]


def table(*lines, name="labels.csv"):
    """Write six pictures, and a table in whose rows {} stands for their names in turn."""
    Path("d").mkdir(exist_ok=True)
    for number, image in enumerate(shapes(6)[0]):
        Image.fromarray(image[..., 0]).save(f"d/{number}.png")
    header, *rows = lines
    Path("d", name).write_text("\n".join([header, *(row.replace("{}", f"{n}.png") for n, row in enumerate(rows))]))
    return "d"


def read(data, kind, **options):
    """Return each picture's targets by name, in the order of the files."""
    source = read_source(data, ReadOptions(label_kind=kind, **options))
    part = source.parts["train"]
    rows = part.values[np.argsort(part.files)] if part.files else part.values
    return [dict(zip(source.outputs, row.tolist())) for row in rows]


def tags_of(data, **options):
    return [[tag for tag, has in row.items() if has] for row in read(data, "multilabel", **options)]


@pytest.mark.parametrize(
    "spell",
    [
        "|".join,
        "; ".join,
        " ".join,
        lambda tags: f'"{", ".join(tags)}"',
        lambda tags: f'"{tags}"',
        lambda tags: '"' + json.dumps(tags).replace('"', '""') + '"',
        lambda tags: f'"[{", ".join(tags)}]"',
    ],
)
def test_a_list_in_a_cell(spell):
    assert tags_of(table("file,tags", *("{}," + spell(tags) for tags in TAGS))) == TAGS


@pytest.mark.parametrize(("yes", "no"), [("1", "0"), ("TRUE", "FALSE"), ("x", ""), ("1.0", "0.0")])
def test_a_column_for_each_tag(yes, no):
    rows = ("{},9," + ",".join(yes if tag in tags else no for tag in ("cat", "dog", "owl")) for tags in TAGS)
    data = table("file,age,cat,dog,owl", *rows)
    assert tags_of(data) == TAGS
    assert tags_of(data, label="cat,owl") == [[tag for tag in tags if tag != "dog"] for tags in TAGS]
    with pytest.raises(InputError, match="--task multilabel"):
        read_source(data, ReadOptions())


def test_a_row_for_each_tag_and_json_lines():
    rows = [f"{number}.png,{tag}" for number, tags in enumerate(TAGS) for tag in tags or [""]]
    assert tags_of(table("file,label", *rows)) == TAGS
    with pytest.raises(InputError, match="--task multilabel"):
        read_source("d", ReadOptions())
    Path("d/labels.csv").unlink()
    many = [f"t{n}" for n in range(9)]
    lines = [json.dumps({"file_name": f"{n}.png", "labels": tags}) for n, tags in enumerate([*TAGS[:5], many])]
    assert tags_of(table(*lines, name="metadata.jsonl")) == [*TAGS[:5], many]


def test_tags_keep_their_spaces_where_another_separator_is_used():
    assert tags_in(["polar bear|ice", "polar bear", ""]) == [["polar bear", "ice"], ["polar bear"], []]


@given(st.lists(st.lists(st.text("abc ,|'\"é", min_size=1).map(str.strip).filter(bool), unique=True), min_size=1))
def test_any_tags_survive_as_json(lists):
    assert tags_in([json.dumps(tags) for tags in lists]) == lists


@given(st.floats(-1e12, 1e12))
def test_any_number_survives(number):
    assert number_in(repr(number)) == number


@pytest.mark.parametrize(("separator", "point"), [(",", "."), (";", ",")])
def test_a_column_of_numbers(separator, point):
    rows = (f"{{}}{separator}{str(number).replace('.', point)}{separator}ok" for number in NUMBERS)
    data = table(separator.join(["file", "weight", "note"]), *rows)
    assert read(data, "regression") == [{"weight": number} for number in NUMBERS]


def test_several_numbers_must_be_named():
    data = table("file,age,weight", *(f"{{}},{n},{number}" for n, number in enumerate(NUMBERS)))
    assert read(data, "regression", label="weight,age")[1] == {"weight": 1234.5, "age": 1}
    with pytest.raises(InputError, match=r"'age', 'weight'\. Choose with --label"):
        read(data, "regression")


@pytest.mark.parametrize("cell", ["12 kg", '"1,234"', "inf", "1e99"])
def test_a_cell_that_is_no_plain_number_is_refused_by_its_line(cell):
    data = table("file,weight", *(f"{{}},{number}" for number in [1, 2, cell, 4, 5, 6]))
    with pytest.raises(InputError, match="line 4"):
        read(data, "regression")


def test_a_missing_number_skips_its_row_with_a_warning():
    data = table("file,weight", *(f"{{}},{number}" for number in [1, "NA", "", 4, 5, 6]))
    source = read_source(data, ReadOptions(label_kind="regression"))
    assert sorted(source.parts["train"].values[:, 0]) == [1, 4, 5, 6] and "skipped: 2" in source.warnings[0]


@pytest.mark.parametrize(
    ("labels", "advice"), [(NUMBERS, "--task regression"), (["a", "b", "a|b", "a", "b", "a|b"], "--task multilabel")]
)
def test_an_ambiguous_table_is_read_only_with_a_task(labels, advice):
    data = table("file,label", *(f"{{}},{label}" for label in labels))
    with pytest.raises(InputError, match=f"{advice}, or --task classes"):
        read_source(data, ReadOptions())
    assert len(read_source(data, ReadOptions(label_kind="classes")).parts["train"].names) == len(set(labels))


def test_folders_and_arrays():
    images, labels = shapes(6)
    assert [row["value"] for row in read(write_folders("f", images, labels, ["1", "2.5", "4"]), "regression")] == [
        *(1, 1, 2.5, 2.5, 4, 4)
    ]
    with pytest.raises(InputError, match="needs labels that are numbers"):
        read(write_folders("g", images, labels), "regression")
    assert read((images, np.array(NUMBERS)), "regression") == [{"value": number} for number in NUMBERS]
    rows = np.array([[tag in tags for tag in ("owl", "cat", "dog")] for tags in TAGS])
    np.savez("d.npz", x=images, y=rows, classes=["owl", "cat", "dog"])
    assert list(map(sorted, tags_of("d.npz"))) == TAGS
    assert tags_of(list(zip(images, TAGS))) == TAGS
    with pytest.raises(InputError, match="--task multilabel"):
        read_source("d.npz", ReadOptions())
    with pytest.raises(InputError, match="ones and zeros"):
        read((images, labels), "multilabel")


def test_parquet():
    pyarrow = pytest.importorskip("pyarrow")
    from pyarrow import parquet

    files = [io.BytesIO() for _ in TAGS]
    for file, image in zip(files, shapes(6)[0]):
        Image.fromarray(image[..., 0]).save(file, "png")
    columns = {"image": [file.getvalue() for file in files], "labels": TAGS, "weight": NUMBERS}
    parquet.write_table(pyarrow.table(columns), "d.parquet")
    assert tags_of("d.parquet") == TAGS
    assert [row["value"] for row in read("d.parquet", "regression", label="weight")] == NUMBERS


@pytest.mark.parametrize("seed", range(3))
def test_each_split_gets_its_share_of_rare_tags_and_of_high_numbers(seed):
    rng = np.random.default_rng(seed)
    images = shapes(1000, seed=seed)[0]
    tags = rng.random((1000, 4)) < [0.6, 0.3, 0.1, 0.02]
    data = make_splits(read_source((images, tags), ReadOptions(label_kind="multilabel")), seed)
    assert np.all(np.abs(data.test.values.sum(0) - 0.15 * tags.sum(0)) <= [6, 5, 3, 1])
    assert np.array_equal(data.test.values, tags[data.test.rows])
    numbers = rng.exponential(size=1000)
    data = make_splits(read_source((images, numbers), ReadOptions(label_kind="regression")), seed)
    assert (data.test.values > np.quantile(numbers, 0.9)).sum() == 15


def test_names_of_several_words_are_not_taken_apart():
    assert tags_in(["traffic light", "car", "stop sign"]) == [["traffic light"], ["car"], ["stop sign"]]
    rows = [f"{number}.png,{tag}" for number in range(6) for tag in ("red car", "blue car", "red bus", "blue bus")]
    assert tags_of(table("file,tag", *rows))[0] == ["blue bus", "blue car", "red bus", "red car"]


def test_near_duplicates_with_different_numbers_stay_on_one_side():
    originals = np.stack([np.asarray(Image.fromarray(x).resize((32, 32))) for x in noise((40, 10, 10))])
    images = np.concatenate([originals, originals // 2 + 40])
    source = read_source((images, np.arange(80.0)), ReadOptions(label_kind="regression"))
    assert np.array_equal(find_copies(source, True, lambda *_: None).overall, np.arange(80) % 40)


def noise(shape):
    return np.random.default_rng(0).integers(0, 256, shape, np.uint8)


def test_lists_from_python_need_the_task():
    with pytest.raises(InputError, match="multilabel"):
        read_source(list(zip(shapes(6)[0], TAGS)), ReadOptions())
