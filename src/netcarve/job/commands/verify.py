"""netcarve verify: did a search beat chance? It trains the pick and random networks of like cost by one recipe."""

import math
import random
from contextlib import suppress
from pathlib import Path
from typing import Any

from netcarve import storage
from netcarve.errors import InputError
from netcarve.flags import SEARCH_FLAGS, whole_number
from netcarve.job import statistics
from netcarve.job.commands.report import write_report
from netcarve.job.commands.trials import Trials
from netcarve.job.folder import RunFolder
from netcarve.job.journal import Listener
from netcarve.job.reopening import FinishedSearch, reopen_search
from netcarve.job.request import make_budget
from netcarve.job.run import Run
from netcarve.report.cautions import METRIC_NAMES
from netcarve.space import Architecture
from netcarve.storage.schemas import VERIFICATION
from netcarve.training.clock import Stopwatch

_REPEATS = 3  # trainings of the pick
_DEFAULT_RIVALS = 8
_FEWEST_RIVALS = 3
_MOST_RIVALS = 200
_LIKE = 1.25  # two costs are alike if one is at most this many times the other
_DRAWS = 3000


def rivals(search: FinishedSearch, winner: Architecture, count: int, seed: int) -> list[Architecture]:
    """Draw candidates within the run's limits whose cost is like the winner's or, if those are rare, the nearest."""
    space = search.method.space
    rng = random.Random(f"verify {seed}")
    near = math.log(_LIKE)
    distances: dict[Architecture, float] = {}
    for _ in range(_DRAWS):
        candidate = space.canonical({label: rng.choice(values) for label, values in search.method.choices.items()})
        if candidate in distances:
            continue
        network = space.resolve(candidate)
        if network != winner and space.meter.fraction_used(network) <= 1:
            ratio = space.meter.limited_cost(network) / space.meter.limited_cost(winner)
            distances[candidate] = max(abs(math.log(ratio)), near)  # all that are near rank alike
            if list(distances.values()).count(near) == count:
                break
    if len(distances) < _FEWEST_RIVALS:
        raise InputError(
            f"Only {len(distances)} other networks were found within the limits, and a check needs {_FEWEST_RIVALS}. "
            "Train those one by one instead."
        )
    return sorted(distances, key=distances.__getitem__)[:count]


def conclusions(trials: list[dict[str, Any]], pictures: int, metric_name: str = "accuracy") -> dict[str, Any]:
    """Compare the pick with the random networks, and correlate the search's scores with those networks' accuracies."""
    others = [trial for trial in trials if not trial["picked"]]  # the pick was chosen for its score, and would bias tau
    accuracies = [trial["accuracy"] for trial in others]
    tau = statistics.kendall([-math.inf if trial["score"] is None else trial["score"] for trial in others], accuracies)
    gain, (low, high) = statistics.gain(
        [trial["accuracy"] for trial in trials if trial["picked"]], accuracies, pictures
    )

    costs = [trial["relative_cost"] for trial in others]
    if min(costs) >= 0.99 / _LIKE and max(costs) <= 1.01 * _LIKE:
        baseline = "random networks of like cost"
    else:
        baseline = f"random networks of {min(costs):.2g} to {max(costs):.2g} times its pick's cost"
    span = f"95% interval {100 * low:+.1f} to {100 * high:+.1f}"
    if low > 0:
        verdict = f"The search beat {baseline} by {100 * gain:.1f} points of {metric_name} ({span})."
    elif high < 0:
        verdict = f"The search did worse than {baseline}, by {-100 * gain:.1f} points of {metric_name} ({span})."
    else:
        verdict = (
            f"The search's gain over {baseline}, {100 * gain:+.1f} points of {metric_name} ({span}), is within noise."
        )
    interval = None if tau is None else statistics.kendall_interval(tau, len(others))
    return {"tau": tau, "tau_interval": interval, "gain": gain, "gain_interval": [low, high], "verdict": verdict}


def verify(
    run: Run,
    *,
    time: Any,
    epochs: Any,
    networks: Any,
    seed: Any,
    data: Any,
    device: Any,
    objects: dict[str, Any],
    listener: Listener,
    started: float | None,
) -> dict[str, Any]:
    """Write verify.json and return its content. A repeated call carries on after the last network that finished."""
    stopwatch = Stopwatch(started)
    folder = RunFolder(run.path)
    unfinished = folder.checkpoints / folder.verification.name
    asked = make_budget("5m" if time is None and epochs is None else time, epochs)
    networks = _DEFAULT_RIVALS if networks is None else networks
    asked["networks"] = whole_number(networks, "--networks", _FEWEST_RIVALS, _MOST_RIVALS)
    asked["seed"] = whole_number(seed, "--seed", 0)
    with (
        folder.locked("Wait for it."),
        reopen_search(run, data, SEARCH_FLAGS["device"].stored(device), objects) as search,
    ):
        turns: list[Architecture | None] = [*rivals(search, run.architecture, asked["networks"], asked["seed"])]
        for repeat in range(_REPEATS):  # None is the pick, spread out so that slow spells fall on both sides
            turns.insert(repeat * (len(turns) + 1) // _REPEATS, None)
        trials = Trials(search, run.architecture, asked["epochs"], _seconds_each(asked["time"], stopwatch, len(turns)))
        seconds = _seconds_each(asked["time"], stopwatch, len(turns))  # again, since measuring the speed took time
        if seconds is not None and seconds < trials.min_seconds:
            needed = 1.3 * (stopwatch.spent + 1 + len(turns) * trials.min_seconds)
            raise InputError(
                f"--time is too short to train {len(turns)} networks. Give at least {needed:.0f}s, or fewer --networks."
            )

        tested = {"split": trials.split, "samples": len(trials.tested)}
        done = _finished_trials(unfinished, asked)
        record = {"format": VERIFICATION.format, "asked": asked, **tested, "trials": done}
        listener({"event": "trials", "count": len(turns), "seconds": seconds, "epochs": asked["epochs"], **tested})
        for number in range(len(done), len(turns)):
            trial = _describe(search, run.architecture, turns[number])
            trial["accuracy"] = trials.accuracy(Architecture(trial["architecture"]), asked["seed"] + number, seconds)
            done.append(trial)
            storage.write(unfinished, VERIFICATION, record)
            listener({"event": "trial", "number": number + 1, "count": len(turns), **trial})

        distinct = len(set(trials.tested.split.groups_or_singles().tolist()))
        record |= conclusions(done, distinct, METRIC_NAMES[search.settings.data.metric])
        storage.write(folder.verification, VERIFICATION, record)
        unfinished.unlink(missing_ok=True)
        write_report(folder)
    return record


def _seconds_each(time: float | None, stopwatch: Stopwatch, count: int) -> float | None:
    return None if time is None else (time - stopwatch.spent - 1) / count


def _finished_trials(path: Path, asked: dict[str, Any]) -> list[dict[str, Any]]:
    """Return the trials of an interrupted check, if that was asked the same."""
    with suppress(InputError):
        earlier = storage.read(path, VERIFICATION)
        if earlier["asked"] == asked:
            return earlier["trials"]
    return []


def _describe(search: FinishedSearch, winner: Architecture, candidate: Architecture | None) -> dict[str, Any]:
    """Return a trial's network, its costs and the search's score of it. None stands for the winner."""
    space = search.method.space
    network = winner if candidate is None else space.resolve(candidate)
    rating = {"score": math.nan} if candidate is None else search.rate(candidate)
    return {
        "architecture": dict(network),
        "picked": candidate is None,
        **space.cost(network)._asdict(),
        "relative_cost": round(space.meter.limited_cost(network) / space.meter.limited_cost(winner), 3),
        **{key: value if math.isfinite(value) else None for key, value in rating.items()},
    }
