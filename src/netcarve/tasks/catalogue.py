"""The built-in tasks by name."""

from netcarve.tasks.base import Task
from netcarve.tasks.classification import Classification

DEFAULT_TASK = "classes"
TASKS: dict[str, type[Task]] = {
    "classes": Classification,
}
