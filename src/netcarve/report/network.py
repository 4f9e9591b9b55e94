"""Drawings of an architecture: a chain of parts, or the graphs of its cells."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from netcarve.models.catalogue import space_called
from netcarve.models.darts.genotype import CELLS, Genotype
from netcarve.report.charts import COLOURS, label, svg
from netcarve.report.record import Json, Record

_ROW_HEIGHT, _GAP = 21, 11
_LANE_WIDTH, _BOX_WIDTH = 17, 178
_MAX_LAYERS = 300


class State(NamedTuple):
    name: str
    edges: Sequence[tuple[str, int]] = ()  # each an operation, and the earlier state that it reads


class Network(NamedTuple):
    cells: list[tuple[str, str]]  # a name and a drawing
    parts: list[tuple[str, str]]
    spelling: str
    layers: list[str]


def network(record: Record) -> Network | None:
    architecture = record.architecture
    if not architecture:
        return None
    space = space_called(record.space)
    parts = space.info.describe(architecture)
    cells = []
    if record.space == "darts":
        genotype = Genotype.of(architecture)
        cells = [(f"{name.capitalize()} cell", _darts_states(*genotype.cell(name == "reduce"))) for name in CELLS]
    elif record.space == "nb201":
        cells = [("Cell", _nb201_states(architecture))]
    return Network(
        [(name, _draw_cell(name, states)) for name, states in cells],
        [part for part in parts if not cells or part[0] == "network"],
        " ".join(space.info.spelling(architecture).values()),
        [*_layers(record.graph)],
    )


def _darts_states(gene: Sequence[tuple[str, int]], concat: Sequence[int]) -> list[State]:
    nodes = [State(f"s{index // 2 + 2} = their sum", gene[index : index + 2]) for index in range(0, len(gene), 2)]
    output = State("output = these, joined", [(f"s{node}", node) for node in concat])
    return [State("s0 = the cell before last"), State("s1 = the last cell"), *nodes, output]


def _nb201_states(architecture: Json) -> list[State]:
    names = ("s0 = input", "s1 = the sum", "s2 = the sum", "output = the sum")
    return [
        State(name, [(architecture[f"{source}-{node}"], source) for source in range(node)])
        for node, name in enumerate(names)
    ]


def _draw_cell(name: str, states: Sequence[State]) -> str:
    """Draw each state as a box, wired down a lane of its own to the operations that read it, so no names overlap."""
    left = _LANE_WIDTH * len(states) + 8
    top = 2
    starts: list[float] = []
    wires, boxes = [], []
    for index, state in enumerate(states):
        height = _ROW_HEIGHT * (len(state.edges) + 1) + 4
        boxes.append(
            f'<rect class="box" x="{left}" y="{top}" width="{_BOX_WIDTH}" height="{height}" rx="7" fill="#f3f5f7"/>'
        )
        for row, (operation, source) in enumerate(state.edges):
            y = top + 13 + _ROW_HEIGHT * row
            lane = 4 + _LANE_WIDTH * source
            colour = COLOURS[source % len(COLOURS)]
            boxes.append(label(left + 12, y + 4, operation, "start", "muted" if operation == "none" else "ink"))
            if operation != "none":
                turns = f"H{lane + 7}q-7 0-7 7V{y - 7}q0 7 7 7H{left - 6}"
                wires.append(
                    f'<path class="wire" d="M{left} {starts[source]}{turns}" fill="none" stroke="{colour}" '
                    f'stroke-width="1.6"/><path d="M{left} {y}l-7-4v8z" fill="{colour}"/>'
                )
        starts.append(top + height - 12)
        boxes.append(f'<circle cx="{left}" cy="{starts[-1]}" r="4" fill="{COLOURS[index % len(COLOURS)]}"/>')
        boxes.append(label(left + 12, starts[-1] + 4, state.name, "start"))
        top += height + _GAP
    return svg(left + _BOX_WIDTH + 2, top - _GAP + 2, name, wires + boxes)


def _layers(graph: Json) -> Iterator[str]:
    layers = list(graph.get("layers", {}).items())
    for name, layer in layers[:_MAX_LAYERS]:
        arguments = ", ".join(f"{key}={value}" for key, value in layer["arguments"].items())
        yield f"{name}: {layer['type']}({arguments})"
    if len(layers) > _MAX_LAYERS:
        yield f"and {len(layers) - _MAX_LAYERS:,} more, in model/model.py"
