"""The engine alone, in real processes on loopback."""

import os
import sys
import time
from pathlib import Path

import pytest
from support import ROOT, python, torchrun

SCENARIOS = Path(__file__).parent.parent / "scenarios.py"


def test_every_scenario_holds_in_every_process():
    path = os.pathsep.join([str(ROOT / "tests"), *sys.path])
    done = python(*torchrun(3, SCENARIOS), 3, env={"PYTHONPATH": path, "OMP_NUM_THREADS": "1"}, timeout=200)
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.count("passed:") == SCENARIOS.read_text().count("@scenario")


@pytest.mark.skipif(os.name != "posix", reason="needs SIGSTOP")
def test_a_silent_process_is_given_up_but_a_busy_one_is_not(followers):
    from netcarve import ProcessLost
    from netcarve.engine.launch import launched
    from netcarve.engine.processes import team

    def work():
        slow = team().first(lambda: time.sleep(4) or "done")
        if not team().leads:
            os.kill(os.getpid(), 19)
        return slow

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("NETCARVE_TIMEOUT", "3s")
        patch.setattr("netcarve.engine.launch._GRACE", 0.1)  # a stopped process never ends by itself
        with launched(2, work):
            assert work() == "done"
            with pytest.raises(ProcessLost, match="not answered for 3s"):
                team().most([0])
    assert team().size == 1 and "LOCAL_RANK" not in os.environ
