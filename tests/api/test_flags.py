"""One list of flags gives the Python signatures, the command line's options and the request."""

import dataclasses
import inspect
import typing
from pathlib import Path

import pytest
import typer

import netcarve
from netcarve.cli.commands import app
from netcarve.compat import pdarts
from netcarve.flags import SEARCH_FLAGS
from netcarve.job.request import Request, make_request
from netcarve.methods import SinglePath
from netcarve.tasks import Classification

FORMS = {
    "search": netcarve.search,
    "train": netcarve.train,
    "resume": netcarve.resume,
    "evaluate": netcarve.evaluate,
    "predict": netcarve.predict,
    "inspect": netcarve.inspect,
    "calibrate": netcarve.calibrate,
    "update": netcarve.update,
    "compare": netcarve.compare,
    "doctor": netcarve.doctor,
    "export": netcarve.export_run,
    "verify": netcarve.verify_run,
    "report": netcarve.report_run,
    "profile": netcarve.profile,
    "bench": netcarve.benchmark,
    "pdarts search": pdarts.search,
    "pdarts train": pdarts.train,
}


def commands():
    top = dict(typer.main.get_command(app).commands)
    paper = top.pop("pdarts").commands
    return top | {f"pdarts {name}": command for name, command in paper.items()}


def test_every_command_has_a_python_form_with_its_flags_and_defaults():
    assert set(commands()) == set(FORMS)
    for name, command in commands().items():
        keywords = inspect.signature(FORMS[name]).parameters
        for option in command.params:
            if not option.required and option.name not in ("as_json", "as_csv", "onnx"):
                assert keywords[option.name].default == option.default, (name, option.name)


@pytest.mark.parametrize("name", FORMS)
def test_every_argument_is_documented_and_annotated(name):
    function = FORMS[name]
    for argument in inspect.signature(function).parameters:
        assert f"\n    {argument}: " in inspect.getdoc(function) and argument in typing.get_type_hints(function)


def test_every_flag_is_stored_unless_it_only_says_how_to_run():
    stored = {field.name for field in dataclasses.fields(Request)}
    assert set(SEARCH_FLAGS) - stored == {"out", "resume", "overwrite", "audit", "progress"}


def test_an_unknown_keyword_is_a_type_error():
    with pytest.raises(TypeError, match="'epoch'"):
        netcarve.search("demo", epoch=1)
    with pytest.raises(TypeError, match="'method'"):
        netcarve.train("demo", "default", method="spos")
    with pytest.raises(TypeError, match="'auxiliary'"):
        pdarts.search(auxiliary=True)


@pytest.mark.parametrize(
    ("what", "example"), [("method", "gdas"), ("space", "capsnet"), ("searcher", "nsga2"), ("task", "classes")]
)
def test_an_unknown_name_lists_them_all(what, example):
    with pytest.raises(netcarve.InputError, match=f"no {what} 'list'.*{example}"):
        netcarve.search("demo", **{what: "list"})


def test_a_task_is_a_name_a_file_or_a_class():
    assert make_request("demo").task == "auto"
    assert make_request("demo", task="own.py").task == f"{Path('own.py').absolute()}:Task"
    request = make_request("demo", task=Classification)
    assert (request.task, request.objects) == ("python:Classification", {"task": Classification})


def test_a_users_method_brings_its_default_space():
    class Own(SinglePath):
        default_space = "macro"

    assert make_request("demo", method=Own).space == "macro"
    assert make_request("demo", method=Own, space="darts").space == "darts"
