"""Choices of a value, such as a width, and the sizes that follow from them."""

import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from torch import nn

from netcarve.space.choice import Choice, Copier


class Variable(nn.Module):
    """A value that depends on choices. `*`, `+` and `//` make further ones."""

    @property
    def value(self) -> Any:
        raise NotImplementedError

    def outcomes(self) -> Sequence[Any]:
        raise NotImplementedError

    def frozen(self, clone: Copier) -> nn.Module:
        return FixedValue(self.value)

    def __mul__(self, other: "int | Variable") -> "Variable":
        return _Formula(operator.mul, self, other)

    def __add__(self, other: "int | Variable") -> "Variable":
        return _Formula(operator.add, self, other)

    def __floordiv__(self, other: "int | Variable") -> "Variable":
        return _Formula(operator.floordiv, self, other)

    __rmul__, __radd__ = __mul__, __add__


class ValueChoice(Variable, Choice):
    """A choice of a value, such as a layer's width or kernel size. Read it as `.value`.

    `*`, `+` and `//` derive further sizes from it.

    Args:
        values: The allowed values: text, finite numbers or lists of those.
        label: Its name in an architecture, by default its path in the model. Choices with one label move together.
    """

    def __init__(self, values: Iterable[Any], label: str | None = None) -> None:
        Choice.__init__(self, values, label)

    @property
    def value(self) -> Any:
        return self.selection

    def outcomes(self) -> Sequence[Any]:
        return self.values


class FixedValue(nn.Module):
    def __init__(self, value: Any) -> None:
        super().__init__()
        self.value = value


class _Formula(Variable):
    def __init__(self, function: Callable[[Any, Any], Any], left: Variable, right: int | Variable) -> None:
        super().__init__()
        self.function = function
        self.left, self.right = left, right

    @property
    def value(self) -> Any:
        return self.function(self.left.value, current(self.right))

    def outcomes(self) -> Sequence[Any]:
        rights = self.right.outcomes() if isinstance(self.right, Variable) else [self.right]
        return sorted({self.function(left, right) for left in self.left.outcomes() for right in rights})


def current(size: Any) -> Any:
    return size.value if isinstance(size, Variable) else size


def largest(size: Any) -> Any:
    return max(size.outcomes()) if isinstance(size, Variable) else size
