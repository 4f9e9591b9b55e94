"""A pair of cells as data, and the text in which the DARTS papers' code writes it."""

import ast
import re
import warnings
from collections.abc import Mapping
from typing import Any, NamedTuple

from netcarve.errors import InputError
from netcarve.models.darts.operations import NONE, SKIP, kind_and_kernel

CELLS = ("normal", "reduce")
MAX_NODES = 16
_LONGEST = 4000  # characters of one genotype
_CALL = re.compile(r"(?:\b(\w+)\s*=\s*)?(?:\b\w+\.)?(Genotype\s*\()")  # without \b, a long word takes minutes
Gene = tuple[tuple[str, int], ...]


class Genotype(NamedTuple):
    """A normal cell and a reduction cell, as the DARTS papers' code writes them.

    Args:
        normal: Pairs of an operation and the state that it reads. Entries 2i and 2i + 1 add up to state i + 2.
        normal_concat: The states that are joined to make the cell's output.
        reduce: As `normal`, for the reduction cell.
        reduce_concat: As `normal_concat`, for the reduction cell.
    """

    normal: Gene
    normal_concat: tuple[int, ...]
    reduce: Gene
    reduce_concat: tuple[int, ...]

    def __str__(self) -> str:
        return f"Genotype({', '.join(f'{name}={list(part)}' for name, part in zip(self._fields, self))})"

    def cell(self, reduces: bool) -> tuple[Gene, tuple[int, ...]]:
        """Return the pairs and the joined states of the reduction cell, or else of the normal one."""
        return (self.reduce, self.reduce_concat) if reduces else (self.normal, self.normal_concat)

    @property
    def skips(self) -> int:
        """The number of skip connections in the normal cell."""
        return sum(name == SKIP for name, _ in self.normal)

    @staticmethod
    def of(values: Mapping[str, Any]) -> "Genotype":
        """Check a mapping of the four fields, and return it as a genotype."""
        if missing := [name for name in Genotype._fields if name not in values]:
            raise InputError(f"The genotype lacks {missing[0]}. It needs {', '.join(Genotype._fields)}.")
        normal, reduce = (_validate_cell(cell, values[cell], values[f"{cell}_concat"]) for cell in CELLS)
        return Genotype(*normal, *reduce)

    @staticmethod
    def parse(text: str, name: str | None = None) -> "Genotype":
        """Read a genotype, or the result of a log, or the one called `name` in a file of them. Nothing is run."""
        calls = list(_CALL.finditer(text))
        named = {call[1]: call for call in calls if call[1]}
        if not calls:
            raise InputError("There is no genotype in that text. One begins with Genotype(normal=[...")
        if (name and name not in named) or (not name and len(named) > 1):
            raise InputError(f"The genotypes there are {', '.join(named) or 'unnamed'}. Choose one, as FILE:NAME.")
        if named:
            return _read(text, named[name or next(iter(named))].start(2))
        restricted = text.rfind("Restricting skipconnect")
        if restricted <= calls[0].start():
            return _read(text, calls[-1].start(2))
        # The authors' log lists a cell for every cap and picks none. Their paper takes two skips.
        earlier = [call for call in calls if call.start() < restricted]
        series = [_read(text, call.start(2)) for call in calls[len(earlier) - 1 :]]
        return next((genotype for genotype in series if genotype.skips <= 2), series[-1])


def _validate_cell(cell: str, gene: Any, concat: Any) -> tuple[Gene, tuple[int, ...]]:
    if not (isinstance(gene, list | tuple) and all(isinstance(x, list | tuple) and len(x) == 2 for x in gene)):
        raise InputError(f"In the genotype, {cell} must be a list of pairs such as ('sep_conv_3x3', 0).")
    if len(gene) % 2 or not 1 <= len(gene) // 2 <= MAX_NODES:
        raise InputError(f"The {cell} cell has {len(gene)} entries. It needs two for each of 1 to {MAX_NODES} nodes.")
    for index, (name, source) in enumerate(gene):
        node = index // 2 + 2
        if kind_and_kernel(name)[0] == NONE:
            raise InputError(f"Node {node} of the {cell} cell has the operation {NONE!r}, which only a search may use.")
        if type(source) is not int or not 0 <= source < node:
            raise InputError(f"Node {node} of the {cell} cell reads state {source!r}. Allowed: 0 to {node - 1}.")
    nodes = range(2, len(gene) // 2 + 2)
    is_sequence = isinstance(concat, list | tuple | range)
    if not (is_sequence and concat and all(type(n) is int and n in nodes for n in concat)):
        raise InputError(f"In the genotype, {cell}_concat is {concat!r}. It must list some of {list(nodes)}.")
    return tuple(map(tuple, gene)), tuple(concat)


def _read(text: str, start: int) -> Genotype:
    """Read the call that begins at `start`, up to its closing bracket."""
    rest = text[start : start + _LONGEST]
    depth = 0
    for bracket in re.finditer(r"#.*|[()]", rest):
        depth += {"(": 1, ")": -1}.get(bracket[0], 0)
        if depth == 0:
            rest = rest[: bracket.end()]
            break
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            call: Any = ast.parse(rest, mode="eval").body
        fields = [*zip(Genotype._fields, call.args), *((keyword.arg, keyword.value) for keyword in call.keywords)]
        values = {name: _literal(node) for name, node in fields}
        if len(values) != len(call.args) + len(call.keywords) or set(values) - set(Genotype._fields):
            raise ValueError(f"its fields must be {', '.join(Genotype._fields)}, each once")
    except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError) as error:
        reason = getattr(error, "msg", error)
        raise InputError(f"The genotype cannot be read: {reason}. Copy it whole, as it was printed.") from error
    return Genotype.of(values)


def _literal(node: ast.expr) -> Any:
    match node:
        case ast.Constant(value=str() | int() as value):
            return value
        case ast.List(elts=items) | ast.Tuple(elts=items):
            return tuple(map(_literal, items))
        case ast.Call(func=ast.Name(id="range"), args=arguments, keywords=[]):
            return tuple(range(*map(_literal, arguments))[: MAX_NODES + 1])
        case ast.Call(func=ast.Name(id="list"), args=[inner], keywords=[]):
            return tuple(_literal(inner))
    raise ValueError("it may hold only names, numbers, lists and range()")
