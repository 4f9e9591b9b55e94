"""Benchmark tables, and the scoring of searchers on them."""

import gzip
import itertools
import json
from pathlib import Path
from xml.etree import ElementTree

import pytest
import typer
from typer.testing import CliRunner

from netcarve.bench.regret import summary
from netcarve.bench.table import read_table
from netcarve.cli.bench import bench
from netcarve.errors import InputError
from netcarve.methods.searchers import SEARCHERS

CODES = ["".join(digits) for digits in itertools.product("012", repeat=3)]


def written(text, name="table.csv", encoding="utf-8"):
    content = text.encode(encoding)
    Path(name).write_bytes(gzip.compress(content) if name.endswith(".gz") else content)
    return name


def toy():
    """Validation rises with the sum of the digits, and test falls with it."""
    sums = {code: sum(map(int, code)) for code in CODES}
    rows = [f"{code},{50.5 + n},{90 - n},{n},{-n},{1000 * (n + 1)},{100 * (n + 1)}\n" for code, n in sums.items()]
    return "arch,pets_valid,pets_test,cars_valid,cars_test,pets_macs,params\n" + "".join(rows)


@pytest.fixture
def run():
    app = typer.Typer()
    app.command()(bench)
    written(toy())
    written("index,arch,pi,gpu\n" + "".join(f"0,{int(code)},{1.5 + int(code[0])},1\n" for code in CODES), "ms.csv")
    return lambda line: CliRunner().invoke(app, line.split(), catch_exceptions=False).stdout


def test_the_published_spaces_are_spelled_as_the_supernets_spell_them():
    table = read_table(written("index,arch,cifar10_valid,cifar10_test,cifar10_macs\n7,012340,80,85,9\n", "a.csv.gz"))
    operations = ["none", "skip_connect", "nor_conv_1x1", "nor_conv_3x3", "avg_pool_3x3", "none"]
    (cell,) = table.test
    assert table.space == "nb201" and cell == dict(zip(["0-1", "0-2", "1-2", "0-3", "1-3", "2-3"], operations))
    assert (table.validation[cell], table.test[cell], table.macs[cell], table.params) == (80, 85, 9, {})

    table = read_table(written("arch,test_acc_mean,params,flops\n00000012,45.5,3,7\n10000012,50,4,8\n"))
    first = next(iter(table.test))
    assert table.space == "macro" and table.options["layer_1"] == ("identity", "k3e3") and first["layer_8"] == "k5e6"
    assert table.validation == table.test and table.macs[first] == 7 and "no validation" in table.notes[0]


@pytest.mark.parametrize(
    ("change", "encoding"),
    [
        (lambda text: text.replace("\n", "\r\n") + ",,,\r\n", "utf-8-sig"),
        (lambda text: text.replace(",", ";").replace(".", ","), "utf-8"),
        (lambda text: text.replace(",", "\t").replace("arch", " Arch"), "utf-16"),
        (lambda text: text.replace("\n00", "\n").replace("\n01", "\n1").replace("\n02", "\n2"), "utf-8"),
    ],
)
def test_a_table_survives_a_spreadsheet(change, encoding):
    plain, changed = read_table(written(toy())), read_table(written(change(toy()), encoding=encoding))
    assert changed.validation == plain.validation and changed.options == plain.options and len(plain.test) == 27


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "has no rows"),
        ("PK\0\0", "not text"),
        ("code,test\n01,5\n", "no column 'arch'. Its columns are code, test"),
        ("arch,loss\n01,5\n", "no accuracies"),
        ("arch,test\n01,\n", "No row"),
        ("arch,test\n01,5\n\n02,high\n", "Line 4 .* 'high' in the column 'test'"),
        ("arch,test\n01,5\n02\n", "Line 3 .* 1 cells"),
        ("arch,test\n01,5\n021,6\n", "Line 3 .* '021', but others have 2"),
        ("arch,test\n01,5\n01,6\n", "Lines 2 and 3"),
    ],
)
def test_a_bad_table_is_refused_with_its_cause(text, message):
    with pytest.raises(InputError, match=message):
        read_table(written(text))


def test_a_download_that_was_cut_short_is_named():
    Path("table.csv.gz").write_bytes(gzip.compress(toy().encode())[:60])
    with pytest.raises(InputError, match="cut short"):
        read_table("table.csv.gz")


def test_regret_by_hand():
    table = read_table(written(toy()))
    runs = [[table.codes[code] for code in codes.split()] for codes in ("001 000 222", "011 012")]
    facts = summary(table, set(table.test), runs)
    assert facts["curve"] == [4.5, 4, 1.5] and facts["regret_error"] == pytest.approx(1.5)
    assert (facts["regret"], facts["found_best"], facts["test"], facts["test_regret"]) == (1.5, 0.5, 85.5, 4.5)


def test_every_searcher_is_led_by_validation_alone_and_plotted(run):
    facts = json.loads(run("table.csv --seeds 2 --evaluations 28 --json --out plots/a.svg"))
    assert list(facts["searchers"]) == list(SEARCHERS) and (facts["dataset"], facts["evaluations"]) == ("pets", 27)
    assert {(result["regret"], result["test"]) for result in facts["searchers"].values()} == {(0, 84)}
    assert set(SEARCHERS) <= set(ElementTree.parse("plots/a.svg").getroot().itertext())


@pytest.mark.parametrize(
    ("flags", "feasible", "best"),
    [
        ("--max-macs 2k", 4, 51.5),
        ("--max-params 300 --dataset cars", 10, 2),
        ("--max-latency 1.5ms --latency-table ms.csv --device pi", 9, 54.5),
        ("--max-latency 2 --latency-table ms.csv --device pi --max-macs 2k", 3, 51.5),
    ],
)
def test_limits_bound_the_search_and_the_best(run, flags, feasible, best):
    facts = json.loads(run(f"table.csv --searcher random --seeds 1 --json {flags}"))
    assert (facts["feasible"], facts["best"]["validation"]) == (feasible, best)
    assert facts["searchers"]["random"]["validation"] == best


def test_missing_rows_are_passed_over_and_names_stay_text(run):
    written(toy().replace("222,56.5", "222,").replace("pets", "\x1b[2J"))
    shown = run("table.csv --searcher aging --seeds 2")
    assert "26 of 27" in shown and "55.500 validation" in shown and "\\x1b[2j" in shown and "\x1b" not in shown


def test_a_users_searcher_is_scored_and_blamed(run):
    Path("own.py").write_text(
        "from netcarve.methods import Searcher\n"
        "class Last(Searcher):\n"
        "    def candidates(self, scores, dice):\n"
        "        yield {label: values[-1] for label, values in self.options.items()}\n"
        "class Broken(Searcher):\n"
        "    def candidates(self, scores, dice):\n"
        "        yield max(scores)\n"
    )
    assert "100%  84.000 ± 0.000  own.py:Last" in run("table.csv --searcher own.py:Last --evaluations 1")
    with pytest.raises(InputError, match=r"Broken failed at .*own.py, line 7"):
        run("table.csv --searcher own.py:Broken")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("absent.csv", "Cannot read absent.csv"),
        ("table.csv --dataset mnist", "Choose from pets, cars"),
        ("table.csv --searcher tpe", "not a searcher"),
        ("table.csv --seeds 0", "whole number from 1"),
        ("table.csv --out plot.png", "ends in .svg"),
        ("table.csv --max-macs 10", "at least 1k"),
        ("table.csv --max-macs 1M --dataset cars", "column cars_macs"),
        ("table.csv --max-latency 2ms", "needs --latency-table"),
        ("table.csv --max-latency soon --latency-table ms.csv --device pi", "such as 2ms"),
        ("table.csv --max-latency 1ms --latency-table ms.csv --device pi", "at least 1.5ms"),
        ("table.csv --max-latency 2ms --latency-table ms.csv", "one of its columns: pi, gpu"),
        ("table.csv --latency-table ms.csv", "Add --max-latency"),
        ("table.csv --data pets", "is for --run"),
    ],
)
def test_a_bad_request_is_refused_with_the_way_out(run, line, message):
    with pytest.raises(InputError, match=message):
        run(line)
