"""The conversions from format 1 to format 2. Their constants are those of format 1, and must not follow the code's."""

import math
from typing import Any

from netcarve.storage.settings_schema import Json


def settings(old: Json) -> Json:
    """Spell out what followed from the kind of run, and rename an option."""
    recipe = old["recipe"] | {
        "optimizer": "muon",
        "schedule": "triangle",
        "rate": 1.0,
        "final_rate": 0.0,
        "filter_rate": 1.0,
        "momentum": 0.9,
        "weight_decay": 0.0,
        "max_grad_norm": None,
        "calibration": 1024,
        "rounds": 1,
    }
    if old["pretrained"]:
        recipe |= {"optimizer": "adam", "rate": 0.03, "calibration": 512}
    options = dict(old["options"])
    if "promise_epochs" in options:
        options["expected_epochs"] = options.pop("promise_epochs")
    scores = "lengths" if old["space"] == "capsnet" else "logits"
    return old | {
        "request": old["request"] | {"task": "classes"},
        "scores": scores,
        "recipe": recipe,
        "options": options,
    }


def run_state(old: Json) -> Json:
    """Convert a checkpoint, of which each kind of run had its own layout. `old["settings"]` are the run's."""
    state = old["method"]
    if "method" in state:
        pipeline = {"search": _search(state["method"], old["settings"]["options"])}
    elif "searched" in state:
        searched = state["searched"]
        trainer = state["winner"] and state["winner"]["training"]
        pipeline = _final(state["architecture"], trainer, searched["fraction"])
        pipeline |= {"findings": searched["findings"], "search_steps": searched["steps"]}
    elif "probes" in state:
        pipeline = _transfer(state)
    elif "scores" in state:
        pipeline = _carve(state)
    else:  # one given network. Under the paper's protocol its trainer's state was not nested.
        pipeline = _final(old["settings"]["architectures"][0], state.get("training", state))
    return {"pipeline": pipeline, "budget": old["budget"], "warnings": old["warnings"]}


def _score(candidate: Json, value: float, accuracy: Any = None, loss: Any = None, **more: Any) -> Json:
    score = {"candidate": candidate, "value": value, "accuracy": accuracy, "loss": loss}
    return score | {"complete": True, "details": None} | more


def _board(scores: list[Json], pending: Any = ()) -> Json:
    return {"scores": scores, "pending": list(pending)}


def _final(winner: Json, trainer: Json | None, start: float = 0.0) -> Json:
    return {"winner": winner, "findings": {}, "search_steps": 0, "final_start": start, "final": trainer}


def _carve(state: Json) -> Json:
    scores = [_score(path, -0.5 * math.log(loss + 0.01), accuracy, loss) for path, accuracy, loss in state["scores"]]
    if state["phase"] == "finish":
        return _final(state["architecture"], state["training"]) | {"board": _board(scores)}
    return {"search": {"phase": state["phase"], "board": _board(scores), "trainer": state["training"]}}


def _transfer(state: Json) -> Json:
    scores = [
        _score(cut, -error, accuracy, error, details={"head.weight": weight, "head.bias": bias})
        for cut, accuracy, error, weight, bias in state["probes"]
    ]
    if not state["winner"]:
        return {"search": {"phase": "search", "board": _board(scores)}}
    trainer = state["winner"]["training"]
    for group in trainer["optimizer"]["param_groups"]:
        del group["lr_scale"]  # the recipe's rate has it
    return _final(state["winner"]["architecture"], trainer, state["began"]) | {"board": _board(scores)}


def _search(state: Json, options: Json) -> Json:
    if "stage" in state:  # the DARTS family
        return state | {"phase": "supernet", "board": _board([])}
    if "laps" not in state:  # a zero-cost method
        return {"phase": "search", "board": _board([_score(path, value) for path, value in state["scores"]])}
    laps = [(path, partial_scores) for path, partial_scores in state["laps"] if partial_scores]
    most = max((len(partial_scores) for _, partial_scores in laps), default=0)  # the first path is never dropped
    scores = []
    for path, partial_scores in laps:
        accuracy, loss = partial_scores[-1]
        if options["recipe"] == "paper":
            value = accuracy - 1e-7 * min(loss, 100)
        else:
            value = 0.0 if math.isnan(loss) else math.exp(-max(loss, 0))
        scores.append(_score(path, value, accuracy, loss, complete=len(partial_scores) == most, details=partial_scores))
    others = {key: value for key, value in state.items() if key not in ("laps", "pending", "training")}
    return others | {"board": _board(scores, state["pending"]), "trainer": state["training"]}
