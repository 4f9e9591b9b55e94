"""A training loop for any PyTorch model, which looks after devices, memory, schedules and resuming."""

from netcarve.engine.audit import Audit, audit_transfers
from netcarve.engine.checkpoints import Checkpoints
from netcarve.engine.evaluator import create_supervised_evaluator
from netcarve.engine.events import CallableEventWithFilter, EventEnum, Events, EventsList
from netcarve.engine.handlers import RemovableEventHandle
from netcarve.engine.loop import Engine
from netcarve.engine.memory import MemoryPlan, plan_memory
from netcarve.engine.metrics import Accuracy, ConfusionMatrix, Loss, Metric, TopKCategoricalAccuracy
from netcarve.engine.processes import single_process
from netcarve.engine.state import State
from netcarve.engine.trainer import create_supervised_trainer

__all__ = [
    "Accuracy",
    "Audit",
    "CallableEventWithFilter",
    "Checkpoints",
    "ConfusionMatrix",
    "Engine",
    "EventEnum",
    "Events",
    "EventsList",
    "Loss",
    "MemoryPlan",
    "Metric",
    "RemovableEventHandle",
    "State",
    "TopKCategoricalAccuracy",
    "alone",
    "audit_transfers",
    "create_supervised_evaluator",
    "create_supervised_trainer",
    "plan_memory",
    "single_process",
]

alone = single_process  # a public alias
