"""Quotes the commands that netcarve prints, for this system's shell."""

import re
import shlex
import subprocess
import sys
from collections.abc import Iterable


def quote(word: str) -> str:
    """Return a word as one argument: for a POSIX shell or, on Windows, for both cmd and PowerShell.

    No form of `$` suits both of those. It is written for PowerShell, which would otherwise run what follows it.
    """
    if sys.platform != "win32":
        return shlex.quote(word)
    if re.fullmatch(r"[\w\\/:.=+-]+", word):
        return word
    quoted = '"' + subprocess.list2cmdline([f" {word}"])[2:]  # the space makes it quote, and is then dropped
    return re.sub(r"[$`\u201c-\u201e]", r"`\g<0>", quoted)  # PowerShell takes curly quotes for straight ones


def join(words: Iterable[str]) -> str:
    return " ".join(map(quote, words))
