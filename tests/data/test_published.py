"""Data as repositories and labelling tools publish it is read, or refused with advice that works."""

import json
import os
import shutil
from pathlib import Path
from urllib.parse import quote

import numpy as np
import pyarrow as pa
import pytest
from mottled import CLASSES, mottled, save, save_all, save_table
from pyarrow import parquet

import netcarve
from netcarve import InputError
from netcarve.data import file_index
from netcarve.data.read_options import ReadOptions
from netcarve.data.sources import read_source


def read(data="d", **options):
    """Return each split's labels by path, and the warnings as one text."""
    source = read_source(data, ReadOptions(**options))
    labels = {
        split: {os.path.relpath(name): part.names[label] for name, label in zip(part.files, part.labels)}
        for split, part in source.parts.items()
    }
    return labels, " ".join(source.warnings)


def rows_of(labels, start=""):
    return [(os.path.relpath(path, start) if start else Path(path).name, label) for path, label in labels.items()]


def add_project_files():
    save_all("d/doc/figure{n}.png", 2, seed=9)
    Path("d/README.md").write_text("Trees.")


# Repositories and folders


@pytest.mark.parametrize("place", ["d", "d/Dataset", "d/data/raw", "d/tree-photos"])
def test_a_projects_figures_are_no_class(place):
    labels = save_all(place + "/{label}/{n}.png", 18)
    add_project_files()
    found, warnings = read()
    assert found == {"train": labels} and "not used: 2 ('doc')" in warnings


def test_a_depth_settles_that_such_a_folder_is_a_class():
    save_all("d/{label}/{n}.png", 18), add_project_files()
    assert set(read(class_depth="1")[0]["train"].values()) == {*CLASSES, "doc"}


def test_a_table_deep_in_a_repository_is_found_and_its_column_can_be_chosen():
    labels = save_all("d/src/trees/data/images/{n}.png")
    add_project_files()
    rows = [(name, number % 2, label) for number, (name, label) in enumerate(rows_of(labels, "d/src/trees/data"))]
    save_table("d/src/trees/data/labels.txt", rows, " ")
    with pytest.raises(InputError, match=r"--label 2 gives the classes '0', '1'. --label 3 gives the classes 'ash'"):
        read()
    assert read(label="3")[0] == read(label="column 3")[0] == {"train": labels}
    assert netcarve.inspect("d", label=3)["description"]["labels"] == "column 3 of src/trees/data/labels.txt"
    with pytest.raises(InputError, match="has only column 2, column 3"):
        read(label="kind")


def test_a_project_without_data_has_no_classes():
    add_project_files(), save_all("d/examples/{n}.png", 3)
    with pytest.raises(InputError, match="Not taken for classes: 'doc', 'examples'"):
        read()


@pytest.mark.parametrize("pattern", ["d/{label}_samples/{n}.png", "d/dataset/{label}/day{n}/0.png"])
def test_classes_with_such_words_or_with_subfolders_stay_classes_in_a_project(pattern):
    labels = save_all(pattern, 12) | save_all(pattern.replace("{label}", "ash").replace("{n}", "9{n}"), 30, seed=1)
    Path("d/README.md").touch(), save("d/preview.png", mottled(1, 8)[0])
    found = read()[0]["train"]
    assert found.keys() == labels.keys() and len(set(found.values())) == 3


def test_numbered_classes_with_numbered_takes_are_no_copies_of_each_other():
    for label in "123":
        save_all(f"d/{label}/1/{{n}}.png", 2), save_all(f"d/{label}/2/{{n}}.png", 2)
    assert set(read()[0]["train"].values()) == set("123")


def test_a_depth_settles_that_folders_of_splits_are_classes():
    for label in CLASSES:
        save_all(f"d/{label}/train/cam{{n}}/0.png", 3), save_all(f"d/{label}/test/cam{{n}}/0.png", 2)
    with pytest.raises(InputError, match="add --class-depth 1"):
        read()
    assert {split: len(labels) for split, labels in read(class_depth="1")[0].items()} == {"train": 9, "test": 6}


def test_nested_folders_are_refused_if_a_table_has_other_classes_too():
    labels = save_all("d/train/leafy/{label}/{n}.png") | save_all("d/train/young/{label}/{n}.png", seed=1)
    save_table("d/train.txt", [(name, label, len(name) % 2) for name, label in rows_of(labels, "d")])
    with open("d/train.txt", "a") as file:
        file.write("train/gone.png,ash,2")
    with pytest.raises(InputError, match=r"--label 2 gives.*--class-depth 2 gives"):
        read()
    assert read(label="2")[0] == read(class_depth="2")[0] == {"train": labels}


def test_a_second_copy_of_the_classes_is_no_class():
    labels = save_all("d/{label}/{n}.png")
    save_all("d/augmented/{label}/{n}.png", 6, seed=1)
    found, warnings = read()
    assert found == {"train": labels} and "'augmented'" in warnings


def test_several_data_sets_are_refused_with_the_path_of_one():
    for version in ("v1", "v2"):
        save_all(f"d/{version}/train/{{label}}/{{n}}.png"), save_all(f"d/{version}/test/{{label}}/{{n}}.png", seed=1)
    with pytest.raises(InputError, match=r"several data sets: 'v1', 'v2'.*d/v1\."):
        read()


def test_nested_class_folders():
    labels = save_all("d/leafy/{label}/{n}.png") | save_all("d/young/{label}/{n}.png", seed=1)
    save("d/moss/0.png", mottled(1, 8, seed=2)[0])
    found, warnings = read()
    assert set(found["train"].values()) == {"leafy", "moss", "young"}
    assert "--class-depth 2 gives the classes 'ash', 'elm', 'moss' and 1 more" in warnings
    found, warnings = read(class_depth="2")
    assert found["train"] == labels | {"d/moss/0.png": "moss"} and "--class-depth 1-2 would keep them apart" in warnings
    assert read(class_depth="1-2")[0]["train"]["d/young/elm/1.png"] == "young/elm"
    assert read(class_depth="1")[1] == ""


def test_after_one_guess_at_the_place_nested_folders_are_refused():
    labels = save_all("d/data/anna/{label}/{n}.png") | save_all("d/data/ben/{label}/{n}.png", seed=1)
    add_project_files()
    with pytest.raises(InputError, match="--class-depth 2 gives the classes 'ash'"):
        read()
    assert read(class_depth="2")[0] == {"train": labels}


def test_classes_in_the_names_of_files_are_offered():
    labels = save_all("d/IMAGES/{label}_{n}.png")
    with pytest.raises(InputError, match=r"start with 'ash', 'elm', 'oak'.*--label filename"):
        read()
    assert read(label="filename")[0] == {"train": labels}


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        ("d", {"label": "kind"}, "no table in"),
        ("d.npz", {"label": "kind"}, "--label chooses the labels of picture files"),
        ("d.npz", {"class_depth": 2}, "--class-depth chooses the labels of picture files"),
        ("d", {"class_depth": 0}, "from 1 to 9"),
        ("d", {"class_depth": "2-1"}, "from 1 to 9"),
        ("d", {"pixel_range": "9:1"}, "black and of white"),
    ],
)
def test_a_flag_that_cannot_be_obeyed_is_refused(data, options, message):
    save_all("d/{label}/{n}.png"), np.savez("d.npz", x=mottled(12, 8), y=np.arange(12) % 2)
    with pytest.raises(InputError, match=message):
        netcarve.inspect(data, **options)


@pytest.mark.parametrize("options", [{}, {"label": "2"}, {"group": r"(\d)\.png"}], ids=str)
@pytest.mark.parametrize("table", ["d/val.csv", "d/val/val_annotations.txt", "d/solution.csv"])
def test_class_folders_for_training_and_a_table_for_validation(table, options):
    train, held = save_all("d/train/{label}/{n}.png"), save_all("d/val/images/v{n}.png", 6, seed=1)
    save_table(table, [(name, label, 3, number % 2) for number, (name, label) in enumerate(rows_of(held))], "\t")
    assert read(**options) == ({"train": train, "validation": held}, "")


def test_a_table_for_training_and_class_folders_for_the_test():
    train, test = save_all("d/train/{n}.png"), save_all("d/test/{label}/{n}.png", 6, seed=1)
    save_table("d/train.csv", [("file", "label"), *rows_of(train)])
    assert read() == ({"train": train, "test": test}, "")


def test_a_models_answers_never_label_the_test_split():
    save_all("d/train/{label}/{n}.png")
    save_table("d/test_predictions.csv", [("file", "label"), *rows_of(save_all("d/test/t{n}.png", 6, seed=1))])
    found, warnings = read()
    assert list(found) == ["train"] and "test_predictions.csv" in warnings and "6 ('test')" in warnings


def test_labels_in_a_form_that_is_not_read_are_named():
    save_all("d/{label}/{n}.png")
    Path("d/coco.json").write_text(json.dumps({"images": [{"file": f"{n}.png"} for n in range(5)], "more": [{"a": 1}]}))
    Path("d/labels.xlsx").touch()
    assert "as COCO's files do)), 'labels.xlsx' (save it as CSV)." in read()[1]


@pytest.mark.parametrize(
    ("name", "content", "warning"),
    [
        ("meta/train.txt", "ash/p0\nelm/p1\noak/p2", "Lists of pictures that are not obeyed: 'meta/train.txt'"),
        ("splits.csv", "file,split\np0.png,train\np1.png,test", "Lists of pictures that are not obeyed: 'splits.csv'"),
        ("splits.json", '{"train": ["p0.png"], "test": ["p1.png"]}', "not obeyed: 'splits.json'"),
        ("train_test_split.txt", "1 0\n2 1", "Not read: 'train_test_split.txt'"),
        ("Annotations/p{n}.xml", "<annotation/>", "Annotation files such as 'Annotations/p0.xml' are not read"),
    ],
)
def test_splits_and_labels_in_other_forms_are_named_with_a_form_that_works(name, content, warning):
    labels = save_all("d/{label}/p{n}.png")
    for number in range(12):
        (path := Path("d", name.format(n=number))).parent.mkdir(exist_ok=True)
        path.write_text(content)
    found, warnings = read()
    assert found == {"train": labels} and warning in warnings and "columns file, label and split" in warnings


def test_other_things_that_look_like_splits_or_classes_are_named():
    save_all("d/{label}/train_{n}.png"), save_all("d/unsorted/test_{n}.png", 3)
    assert "splits in the pictures' names are not obeyed" in read()[1] and "'unsorted' counts as a class" in read()[1]
    save_all("e/train/{label}.{n}.png")
    with pytest.raises(InputError, match="add --label filename"):
        netcarve.inspect("e")
    np.savez("f.npz", x=mottled(12, 8), y=np.arange(12) % 2, test_idx=np.arange(3))
    assert "Arrays that are not used: 'test_idx'" in netcarve.inspect("f.npz")["warnings"][0]


# Masks


@pytest.mark.parametrize(
    ("picture", "mask"),
    [
        ("{n}.jpg", "{n}.png"),
        ("{n}.png", "{n}_mask.png"),
        ("images/{n}.png", "masks/{n}.png"),
        ("{n}.bmp", "gt_{n}.png"),
        ("x/{n}.png", "x_masks/{n}.png"),
        ("{n}_img.png", "{n}_label.png"),
        ("images/img_{n}.png", "masks/mask_{n}.png"),
    ],
)
def test_masks_are_left_out_and_reported(picture, mask):
    for number, pixels in enumerate(mottled(9, 128)):
        save(f"d/{CLASSES[number % 3]}/{picture.format(n=number)}", pixels)
        save(f"d/{CLASSES[number % 3]}/{mask.format(n=number)}", np.uint8(pixels > 170) * (number % 4 * 85))
    found, warnings = read()
    assert sorted(found["train"]) == sorted(f"d/{CLASSES[n % 3]}/{picture.format(n=n)}" for n in range(9))
    assert warnings.startswith("Left out 9 masks") and len(read(keep_masks=True)[0]["train"]) == 18


def test_photographs_of_masks_and_drawings_in_two_formats_are_no_masks():
    for number, pixels in enumerate(mottled(6, 32)):
        save(f"d/mask/{number}.png", pixels), save(f"d/images/{number}.png", pixels.T)
        for suffix in ("png", "bmp"):
            save(f"e/{number % 2}/{number}.{suffix}", np.uint8(pixels > 250) * 255)
    assert len(read("d")[0]["train"]) == len(read("e")[0]["train"]) == 12


# Exports


def label_studio_address(number, name):
    return f"/data/upload/7/{number * 99991:08x}-{quote(name)}"


@pytest.mark.parametrize("form", ["csv", "json", "json-min"])
@pytest.mark.parametrize(
    "address",
    [
        label_studio_address,
        lambda number, name: label_studio_address(number, name.replace(" ", "_").replace("(", "").replace(")", "")),
        lambda _, name: f"/data/local-files/?d=images/{quote(name)}",
        lambda _, name: f"https://example.org/bucket/{quote(name)}?signature=1",
    ],
)
def test_label_studio(form, address):
    labels = save_all("d/images/été ({n}).png")
    tasks = [(n, address(n, name), label) for n, (name, label) in enumerate(rows_of(labels))]
    if form == "csv":
        header = ("annotator", "choice", "id", "image", "lead_time")
        save_table("d/project-7.csv", [header, *((n % 2, label, n, image, n / 7) for n, image, label in tasks)])
    elif form == "json-min":
        records = [{"image": image, "id": n, "choice": label, "annotator": n % 2} for n, image, label in tasks]
    else:
        answer = lambda label: [{"result": [{"type": "choices", "value": {"choices": [label]}}]}]  # noqa: E731
        records = [
            {"id": n, "predictions": answer("guess"), "annotations": answer(label), "data": {"image": image}}
            for n, image, label in tasks
        ]
    if form != "csv":
        Path("d/project-7.json").write_text(json.dumps(records))
    assert read() == ({"train": labels}, "")


@pytest.mark.parametrize("has_top_file", [True, False])
def test_edge_impulse(has_top_file):
    splits = {"training": save_all("d/training/x.{n}.png"), "testing": save_all("d/testing/y.{n}.png", 6, seed=1)}

    def write(folder, categories):
        files = [
            {"path": path, "category": category, "label": {"type": "label", "label": label}, "boundingBoxes": []}
            for category in categories
            for path, label in rows_of(splits[category], folder)
        ]
        Path(folder, "info.labels").write_text(json.dumps({"version": 1, "files": files}))

    write("d/training", ["training"]), write("d/testing", ["testing"])
    if has_top_file:
        write("d", splits)
    assert read() == ({"train": splits["training"], "test": splits["testing"]}, "")


def test_a_one_hot_row_with_two_marks_or_none_is_skipped_and_named():
    labels = save_all("d/train/{n}.png", 15)
    rows = [[name, *(int(label == each) for each in CLASSES)] for name, label in rows_of(labels)]
    rows[0][1:], rows[1][1:] = (1, 1, 0), (0, 0, 0)
    save_table("d/train/_classes.csv", [("filename", *CLASSES), *rows])
    found, warnings = read()
    assert found == {"train": dict(list(labels.items())[2:])}
    assert (
        "with several labels are skipped: 1. '0.png'" in warnings
        and "without a label are skipped: 1. '1.png'" in warnings
    )


def test_one_hot_cells_as_spreadsheets_leave_them():
    labels = save_all("d/tree {n}.png", 24)
    rows = [[name, *(f"{label == each:E}" for each in CLASSES)] for name, label in rows_of(labels)]
    rows[0][0], rows[1][1] = "tree\u00a00.png\0", "#DIV/0!"
    save_table("d/t.csv", [("file", *CLASSES), *rows, ("Total", 8, 8, 8)])
    found, warnings = read()
    del labels["d/tree 1.png"]
    assert found == {"train": labels} and "skipped: 2. 'tree 1.png', 'Total'" in warnings


def test_a_mapping_from_names_to_labels():
    labels = save_all("d/images/{n}.png")
    Path("d/labels.json").write_text(json.dumps(dict(rows_of(labels))))
    assert read() == ({"train": labels}, "")


def test_parquet_takes_a_label_column():
    images = [Path(path).read_bytes() for path in save_all("p/{n}.png", 4)]
    parquet.write_table(pa.table({"image": images, "label": list("aabb"), "region": ["AS", "EU"] * 2}), "d.parquet")
    for label in ("Region", "3"):
        assert list(read("d.parquet", label=label)[0]["train"].values()) == ["AS", "EU"] * 2


# Tables


@pytest.mark.parametrize("spell", [os.path.abspath, lambda path: f"../../{path}", lambda path: path.replace("/", "\\")])
def test_a_table_may_lead_out_of_its_folder_but_not_out_of_an_archive(spell):
    labels = save_all("photos/2024/{n}.png")
    save_table("work/v1/all.csv", [("file", "label"), *((spell(path), label) for path, label in labels.items())])
    assert read("work/v1/all.csv") == read("work") == ({"train": labels}, "")
    with pytest.raises(InputError, match="No labelled pictures"):
        read(shutil.make_archive("packed", "zip", "work"))


@pytest.mark.parametrize("pattern", ["{day}/{n}.png", "{day}/cam/{n}.png"])
def test_rows_of_an_absent_folder_do_not_label_their_namesakes(pattern):
    labels = save_all("d/" + pattern.replace("{day}", "day1"))
    rows = rows_of(labels, "d")[:8] + [(pattern.format(day="day2", n=n), "fir") for n in range(8, 12)]
    save_table("d/labels.csv", [("file", "label"), *rows])
    found, warnings = read()
    assert found == {"train": dict(list(labels.items())[:8])} and "missing are skipped: 4. 'day2/" in warnings


def test_absolute_paths_keep_their_split_folders_and_a_copy_reads_its_own_pictures():
    splits = {"train": save_all("d/train/{n}.png"), "test": save_all("d/test/{n}.png", 6, seed=1)}
    rows = [(os.path.abspath(path), label) for labels in splits.values() for path, label in labels.items()]
    rows[0] = (rows[0][0].replace("/d/", "/e/"), rows[0][1])  # from a colleague's machine
    save_table("lists/all.csv", rows[1:]), save_table("d/all.csv", rows)
    assert read("lists/all.csv")[0]["test"] == splits["test"] and read() == (splits, "")
    assert all(path.startswith("copy/") for path in read(shutil.copytree("d", "copy"))[0]["train"])


def test_the_labels_folder_counts_before_a_folder_in_the_tables_name():
    labels = {path: label for label in CLASSES for path in save_all(f"d/{label}/{{n}}.png", 3)}
    save_table("d/ash_labels.csv", rows_of(labels))
    assert read("d/ash_labels.csv") == ({"train": labels}, "")


def test_a_one_hot_class_and_a_status_may_look_like_splits():
    names = [name for name, _ in rows_of(save_all("d/{n}.png"))]
    save_table(
        "d/t.csv", [("file", "split", "fold", "state"), *((x, n % 2, 1 - n % 2, "valid") for n, x in enumerate(names))]
    )
    found, warnings = read()
    assert list(found) == ["train"] and set(found["train"].values()) == {"split", "fold"} and not warnings


def test_matching_names_that_repeat_in_every_folder_takes_linear_work(monkeypatch):
    calls, plain = [], file_index._parts
    monkeypatch.setattr(file_index, "_parts", lambda name: calls.append(name) or plain(name))
    work = []
    for count in (50, 200):
        labels = save_all(f"d{count}/patient{{n}}/slice.png", count)
        save_table(f"d{count}/t.csv", [(f"C:/old/{name[:-4]}", label) for name, label in rows_of(labels, f"d{count}")])
        calls.clear()
        assert read(f"d{count}/t.csv")[0] == {"train": labels}
        work.append(len(calls))
    assert work[1] < 4.5 * work[0]


def test_two_tables_label_two_folders_of_the_same_names():
    labels = {}
    for batch in (1, 2):
        labels |= (some := save_all(f"d/Batch {batch}/{{n}}.png", seed=batch))
        save_table(f"d/Labels of Batch {batch}.csv", [("ID", "class"), *((name[:-4], y) for name, y in rows_of(some))])
    assert read()[0] == {"train": labels}


@pytest.mark.parametrize(
    ("header", "words", "warning"),
    [
        ("split", ("trn", "tst"), "not obeyed, since they are 'trn', 'tst'"),
        ("is_valid", (False, True), "the column 'is_valid'"),
        ("fold", (0, 1), "the column 'fold'"),
        ("category", ("young", "old"), "and not 'category'. --label chooses another"),
    ],
)
def test_a_column_that_looks_like_splits_or_labels_is_named(header, words, warning):
    labels = save_all("d/{n}.png")
    save_table("d/t.csv", [("file", "label", header), *((*row, words[n > 8]) for n, row in enumerate(rows_of(labels)))])
    found, warnings = read()
    assert found == {"train": labels} and warning in warnings


def test_a_column_of_splits_is_known_by_its_words():
    rows = [(*row, "test" if n > 8 else "train") for n, row in enumerate(rows_of(save_all("d/{n}.png")))]
    save_table("d/t.csv", [("file", "tree", "phase"), *rows])
    assert {split: len(labels) for split, labels in read()[0].items()} == {"train": 9, "test": 3}


@pytest.mark.parametrize(
    ("cells", "classes", "warning"),
    [
        (("EU", "NA", "SA"), {"EU", "SA"}, "'NA' counts as no label"),
        (("ash", "red oak", "oak"), {"ash", "red oak", "oak"}, ""),
        (("['ash']", '{"choices": ["elm"]}', "oak"), set(CLASSES), ""),
    ],
)
def test_odd_cells(cells, classes, warning):
    save_table("d/t.csv", [(name, cells[n % 3]) for n, (name, _) in enumerate(rows_of(save_all("d/p{n}.png")))])
    found, warnings = read()
    assert set(found["train"].values()) == classes and (warning in warnings if warning else not warnings)


@pytest.mark.parametrize("combined", ["ash oak", "ash|elm"])
def test_combined_labels_are_classes_only_if_the_task_says_so(combined):
    cells = ("ash", combined, "oak")
    save_table("d/t.csv", [(name, cells[n % 3]) for n, (name, _) in enumerate(rows_of(save_all("d/p{n}.png")))])
    with pytest.raises(InputError, match="--task multilabel"):
        read()
    found, warnings = read(label_kind="classes")
    assert set(found["train"].values()) == set(cells) and f"several labels: {combined!r}" in warnings


def test_a_list_of_boxes_and_a_table_of_mostly_several_labels_are_refused():
    names = [name for name, _ in rows_of(save_all("d/p{n}.png"))]
    save_table("d/t.csv", [("file", "kind", "x"), *((name, CLASSES[box], box) for name in names for box in range(3))])
    with pytest.raises(InputError, match="as a list of boxes does"):
        read()
    save_table("d/t.csv", [("file", "label"), *((name, '["ash", "elm"]') for name in names)])
    with pytest.raises(InputError, match=r"12 rows of .* have several labels"):
        read()
