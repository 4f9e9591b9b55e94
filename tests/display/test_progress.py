"""What a run's events show in a pipe."""

from netcarve.display.progress import Progress
from netcarve.display.screens import Lines


def shown(capsys, *events):
    progress = Progress(Lines())
    for name, seconds, fields in events:
        progress({"event": name, "seconds": seconds, **fields})
    return capsys.readouterr().out.splitlines()


def test_the_status_comes_now_and_then_with_the_best_accuracy(capsys):
    assert shown(
        capsys,
        ("phase", 0, {"phase": "search"}),
        ("candidate", 1, {"supernet_accuracy": 0.5}),
        ("candidate", 2, {"supernet_accuracy": 0.9, "dropped": True}),
        ("candidate", 3, {"supernet_accuracy": 0.4}),
        ("progress", 4, {"fraction": 0.1, "left": 76}),
        ("progress", 20, {"fraction": 0.25, "left": 60}),
    ) == ["[  0%] searching", "[ 25%] searching, validation accuracy 50.0%, 1m left"]


def test_a_users_method_may_have_a_phase_of_its_own(capsys):
    assert shown(capsys, ("phase", 0, {"phase": "pruning"})) == ["[  0%] pruning"]


def test_a_transcript_takes_the_place_of_the_status(capsys):
    assert shown(capsys, ("lines", 0, {"lines": ["Epoch 1"]}), ("phase", 1, {"phase": "train"})) == ["Epoch 1"]
