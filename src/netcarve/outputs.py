"""A model returns class scores, or a tuple that starts with them."""

from typing import Any


def class_scores(outputs: Any) -> Any:
    return outputs[0] if isinstance(outputs, tuple | list) else outputs
