"""log.txt: a run's events in the format of the P-DARTS scripts' log."""

import math
import time
from typing import Any

from netcarve.files import storing
from netcarve.job.folder import RunFolder
from netcarve.job.settings import Settings
from netcarve.models.darts.genotype import CELLS, Genotype

Event = dict[str, Any]


class PaperLog:
    """A journal's transcript. A call appends an event's lines to log.txt, and returns them."""

    def __init__(self, folder: RunFolder, settings: Settings) -> None:
        self.folder, self.settings = folder, settings
        self.searching = settings.request.arch is None

    def __call__(self, event: Event) -> list[str]:
        stamp = time.strftime("%m/%d %I:%M:%S %p")
        lines = [f"{stamp} {' '.join(line.splitlines())}" for line in self._lines(event)]
        path = self.folder.log
        if lines:
            with storing(path), path.open("a", encoding="utf-8", errors="backslashreplace") as file:
                file.writelines(line + "\n" for line in lines)
        return lines

    def _lines(self, event: Event) -> list[str]:
        loss, top1, top5 = (math.nan if event.get(key) is None else event[key] for key in ("loss", "top1", "top5"))
        match event["event"]:
            case "settings":
                return self._header(event)
            case "stage":
                size = ", ".join(f"{value} {name}" for name, value in event["options"].items())
                return [
                    f"Stage {event['stage']} of {event['stages']}: {size}, {event['candidates']} operations to an edge",
                    f"param size = {(event['weights'] + event['logits']) / 1e6:f}MB",
                    f"of those, {event['weights']} are weights and {event['logits']} are architecture parameters",
                ]
            case "network":
                lines = [str(Genotype.of(self.settings.architectures[0])), f"param size = {event['weights'] / 1e6:f}MB"]
                if event["auxiliary"]:
                    lines.append(f"the auxiliary head has {event['auxiliary']} more")
                return lines
            case "epoch":
                return [f"Epoch: {event['epoch']} lr: {event['rate']:e}"]
            case "step":
                metrics = f"Objs: {loss:e} R1: {100 * top1:f} R5: {100 * top5:f}"
                return [f"{'TRAIN' if self.searching else 'Train'} Step: {event['step']:03d} {metrics}"]
            case "trained":
                return [f"Train_acc {100 * top1:f}", f"Epoch time: {event['duration']:.0f}s"]
            case "scored":
                return [f"Valid_acc {100 * top1:f}"]
            case "pruned":
                lines = [f"------Dropping {event['dropped']} paths------"]
                for cell in CELLS:
                    switches = [list(kept) for edge, kept in event["kept"].items() if edge.startswith(cell)]
                    lines.append(f"switches_{cell} = {switches}")
                return lines
            case "capped":
                return _skip_cap_lines(event["series"])
            case "finished" if self.searching:
                max_skips = self.settings.options["max_skips"]
                return [f"Result, with at most {max_skips} skips:", f"genotype = {event['genotype']}"]
            case "resumed":
                return [f"Resumed at step {event['step']}"]
            case "warning":
                return [f"Warning: {event['message']}"]
        return []

    def _header(self, event: Event) -> list[str]:
        settings, runtime = self.settings, self.settings.runtime
        options = {key: value for key, value in settings.options.items() if key != "departures"}
        counts = ", ".join(f"{count} {split}" for split, count in settings.data.samples.items() if count)
        lines = [
            f"Experiment dir : {self.folder}",
            f"args = {options | settings.space_options | {'seed': settings.request.seed}}",
            f"device: {', '.join(event['devices'])}, {runtime.precision}; global batch: {event['batch_size']}",
            f"pictures: {counts}; augmentation: {event['augmentation']}",
        ]
        for stage, plan in enumerate(settings.stage_memory or settings.plans, 1):
            lines.append(f"memory, stage {stage}: {plan}" if self.searching else f"memory: {plan}")
        lines += settings.notes
        if not self.searching:
            lines.append("Valid_acc is of the test split, and chooses nothing: the last weights are kept.")
        return lines


def _skip_cap_lines(series: list[Event]) -> list[str]:
    lines = [str(Genotype.of(series[0]["architecture"])), "Restricting skipconnect..."]
    for entry in series[1:]:
        lines += [f"Number of skip-connect: {entry['max_skips']}", str(Genotype.of(entry["architecture"]))]
    return lines
