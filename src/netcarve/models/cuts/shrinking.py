"""Takes from a network, step by step, whatever saves the most for the harm that it does."""

import heapq
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from netcarve.models.cuts.labels import DROP, KEEP
from netcarve.models.cuts.trace import Cut, Trace

Harms = Mapping[str, Mapping[Any, float] | Sequence[float]]  # for each label, the harm of each value
_BLOCK_HARM = 0.5  # against 1 for all the channels of a group
_LEAST_HARM = 1e-12


def guessed_harms(trace: Trace) -> Harms:
    """Return harms for when there are no pictures to measure them on. They grow faster as a group narrows."""
    harms: dict[str, Any] = {label: {KEEP: 0.0, DROP: _BLOCK_HARM} for label in trace.residuals}
    for label, size in trace.sizes.items():
        readers = trace.count_readers(label)
        harms[label] = [readers * (1 - kept / size) ** 2 for kept in range(size + 1)]
    return harms


def total_harm(trace: Trace, cut: Cut, harms: Harms) -> float:
    in_use = trace.labels_in_use(cut)
    return sum(harm[cut[label]] for label, harm in harms.items() if label in in_use)


def shrink(
    trace: Trace, start: Cut, values: Mapping[str, Sequence[Any]], harms: Harms, cost: Callable[[Cut], float]
) -> Iterator[Cut]:
    """Yield `start`, and then ever cheaper cuts until nothing more can go.

    Args:
        trace: The network.
        start: The cut to begin with.
        values: The values of each label of `harms`, from the cheapest to the whole.
        harms: What each of those values adds to the error.
        cost: What is to be lowered.
    """
    cut = dict(start)
    yield cut

    def next_step(label: str) -> tuple[float, str, dict[str, Any]] | None:
        """Return the harm for each unit of cost that lowering a label saves, the label, and the lower cut."""
        if label not in trace.labels_in_use(cut):
            return None
        for value in reversed(values[label][: values[label].index(cut[label])]):
            lower = cut | {label: value}
            saved = current_cost - cost(lower)
            if saved > 0:
                return max(total_harm(trace, lower, harms) - current_harm, _LEAST_HARM) / saved, label, lower
        return None

    current_cost = cost(cut)
    current_harm = total_harm(trace, cut, harms)
    # A step saves less as the rest of the network shrinks. So an old ratio is a bound, and only the best is renewed.
    queue = [(0.0, label) for label in harms]
    heapq.heapify(queue)
    while queue:
        _, label = heapq.heappop(queue)
        step = next_step(label)
        if step is None:
            continue
        ratio, _, lower = step
        if not queue or ratio <= queue[0][0]:
            cut = lower
            current_cost = cost(cut)
            current_harm = total_harm(trace, cut, harms)
            yield cut
        heapq.heappush(queue, (ratio, label))
