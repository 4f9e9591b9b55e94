"""Variants of a real task, and the runs on them, for decisions.py. What a work folder has already is not made again."""

import random
import shutil
import subprocess
import sys
from pathlib import Path

import netcarve


def command(*arguments: object) -> None:
    """Run netcarve as a user would, so that its time includes starting Python."""
    subprocess.run([sys.executable, "-m", "netcarve", *map(str, arguments)], check=True, stdout=subprocess.DEVNULL)


def classes_of(task: Path) -> list[str]:
    return sorted(path.name for path in (task / "train").iterdir())


class Case:
    """One task and one seed. Runs get only its train/, and set no test split aside."""

    def __init__(self, task: Path, seed: int, seconds: float, work: Path) -> None:
        self.task, self.seed, self.seconds = task, seed, seconds
        self.folder = work / f"{task.name}-{seed}-{seconds:g}"
        self.classes = classes_of(task)

    def some_classes(self, count: int) -> list[str]:
        return random.Random(self.seed).sample(self.classes, count)

    def _copy(self, name: str, classes: dict[Path, str]) -> Path:
        data = self.folder / f"{name}-data"
        for path, label in classes.items() if not data.exists() else ():
            (data / label).mkdir(parents=True, exist_ok=True)
            shutil.copy(path, data / label)
        return data

    def _pictures(self) -> dict[Path, str]:
        return {path: path.parent.name for path in sorted((self.task / "train").glob("*/*"))}

    def _search(self, name: str, data: Path, share_of_time: float = 1) -> netcarve.Run:
        out = self.folder / name
        if not (out / "result.json").exists():
            flags = ["--time", share_of_time * self.seconds, "--seed", self.seed, "--metric", "accuracy"]
            command("search", data, "--out", out, "--no-test", "--overwrite", *flags)
        return netcarve.open_run(out)

    def whole(self) -> netcarve.Run:
        return self._search("whole", self.task / "train")

    def without(self, count: int) -> netcarve.Run:
        """Return a run that has never seen `some_classes(count)`."""
        left_out = self.some_classes(count)
        kept = {path: label for path, label in self._pictures().items() if label not in left_out}
        return self._search(f"without-{count}", self._copy(f"without-{count}", kept))

    def flipped(self, share: float) -> tuple[netcarve.Run, set[str]]:
        """Return a run of half the time on labels of which a share name a random other class, and those files."""
        rng = random.Random(self.seed)
        pictures = self._pictures()
        flips = rng.sample(list(pictures), round(share * len(pictures)))
        for path in flips:
            pictures[path] = rng.choice([label for label in self.classes if label != pictures[path]])
        return self._search("flipped", self._copy("flipped", pictures), 0.5), {path.name for path in flips}

    def updated(self, count: int) -> netcarve.Run:
        """Return the update of `without(count)` to all classes, in a quarter of the time."""
        out = self.folder / f"updated-{count}"
        if not (out / "result.json").exists():
            first = self.without(count).path
            command("update", first, self.task / "train", "--out", out, "--time", self.seconds / 4, "--overwrite")
        return netcarve.open_run(out)
