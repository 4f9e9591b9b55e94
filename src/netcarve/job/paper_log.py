"""Words a run's events as the P-DARTS scripts' log has them, and keeps that as log.txt."""

import time
from typing import Any

from netcarve.files import storing
from netcarve.job.folder import RunFolder
from netcarve.job.settings import Settings
from netcarve.models.darts.genotype import CELLS, Genotype

Event = dict[str, Any]


class PaperLog:
    def __init__(self, folder: RunFolder, settings: Settings) -> None:
        self.folder, self.settings, self.searching = folder, settings, settings.request.arch is None

    def __call__(self, event: Event) -> list[str]:
        stamp = time.strftime("%m/%d %I:%M:%S %p")
        lines = [f"{stamp} {' '.join(line.splitlines())}" for line in self._lines(event)]
        if lines:
            with (
                storing(self.folder.log),
                self.folder.log.open("a", encoding="utf-8", errors="backslashreplace") as file,
            ):
                file.writelines(line + "\n" for line in lines)
        return lines

    def _lines(self, event: Event) -> list[str]:
        def number(key: str, scale: int = 100) -> float:
            return float("nan") if event[key] is None else scale * event[key]

        match event["event"]:
            case "settings":
                return self._opening(event)
            case "stage":
                size = ", ".join(f"{value} {name}" for name, value in event["options"].items())
                return [
                    f"Stage {event['stage']} of {event['stages']}: {size}, {event['candidates']} operations to an edge",
                    f"param size = {(event['weights'] + event['logits']) / 1e6:f}MB",
                    f"of those, {event['weights']} are weights and {event['logits']} are architecture parameters",
                ]
            case "network":
                head = [f"the auxiliary head has {event['auxiliary']} more"] * bool(event["auxiliary"])
                return [
                    str(Genotype.of(self.settings.architectures[0])),
                    f"param size = {event['weights'] / 1e6:f}MB",
                    *head,
                ]
            case "epoch":
                return [f"Epoch: {event['epoch']} lr: {event['rate']:e}"]
            case "step":
                figures = f"Objs: {number('loss', 1):e} R1: {number('top1'):f} R5: {number('top5'):f}"
                return [f"{'TRAIN' if self.searching else 'Train'} Step: {event['step']:03d} {figures}"]
            case "trained":
                return [f"Train_acc {number('top1'):f}", f"Epoch time: {event['duration']:.0f}s"]
            case "scored":
                return [f"Valid_acc {number('top1'):f}"]
            case "pruned":
                kept = {
                    cell: [list(ops) for edge, ops in event["kept"].items() if edge.startswith(cell)] for cell in CELLS
                }
                return [f"------Dropping {event['dropped']} paths------", *(f"switches_{c} = {kept[c]}" for c in CELLS)]
            case "capped":
                return _series(event["series"])
            case "finished" if self.searching:
                return [
                    f"Result, with at most {self.settings.options['max_skips']} skips:",
                    f"genotype = {event['genotype']}",
                ]
            case "resumed":
                return [f"Resumed at step {event['step']}"]
            case "warning":
                return [f"Warning: {event['message']}"]
        return []

    def _opening(self, event: Event) -> list[str]:
        settings, runtime = self.settings, self.settings.runtime
        options = {key: value for key, value in settings.options.items() if key != "departures"}
        counts = ", ".join(f"{count} {split}" for split, count in settings.data.samples.items() if count)
        return [
            f"Experiment dir : {self.folder}",
            f"args = {options | settings.space_options | {'seed': settings.request.seed}}",
            f"device: {', '.join(event['devices'])}, {runtime.precision}; global batch: {event['batch_size']}",
            f"pictures: {counts}; augmentation: {event['augmentation']}",
            *(
                f"memory{f', stage {n}' * self.searching}: {plan}"
                for n, plan in enumerate(settings.stage_memory or settings.plans, 1)
            ),
            *settings.notes,
            *["Valid_acc is of the test split, and chooses nothing: the last weights are kept."] * (not self.searching),
        ]


def _series(series: list[Event]) -> list[str]:
    lines = [str(Genotype.of(series[0]["architecture"])), "Restricting skipconnect..."]
    for entry in series[1:]:
        lines += [f"Number of skip-connect: {entry['max_skips']}", str(Genotype.of(entry["architecture"]))]
    return lines
