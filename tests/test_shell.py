import shlex
import sys

import pytest

from netcarve import shell


@pytest.mark.parametrize(
    ("word", "on_windows"),
    [
        (r"runs\photos", r"runs\photos"),
        (r"C:\My Pictures\Ann's", '"C:\\My Pictures\\Ann\'s"'),
        ("cats&dogs", '"cats&dogs"'),
        ("a b\\", '"a b\\\\"'),
        ("$(calc)", '"`$(calc)"'),
        ("", '""'),
    ],
)
def test_a_word_stays_one_argument_on_each_system(word, on_windows, monkeypatch):
    monkeypatch.setattr(sys, "platform", "linux")
    assert shlex.split(shell.join(["netcarve", word])) == ["netcarve", word]
    monkeypatch.setattr(sys, "platform", "win32")
    assert shell.quote(word) == on_windows
