"""The interface of NNI 1.x, on netcarve's core. Its modules have the names of those in `nni.nas.pytorch`."""

from netcarve.compat.nni.callbacks import ArchitectureCheckpoint, Callback, LRSchedulerCallback, ModelCheckpoint
from netcarve.compat.nni.classic_nas import (
    get_and_apply_next_architecture,
    report_final_result,
    report_intermediate_result,
)
from netcarve.compat.nni.darts import DartsMutator, DartsTrainer
from netcarve.compat.nni.enas import EnasMutator, EnasTrainer
from netcarve.compat.nni.fixed import FixedArchitecture, apply_fixed_architecture
from netcarve.compat.nni.mutables import InputChoice, LayerChoice, MutableScope
from netcarve.compat.nni.mutator import Mutator
from netcarve.compat.nni.pdarts import PdartsMutator, PdartsTrainer
from netcarve.compat.nni.random import RandomMutator
from netcarve.compat.nni.spos import SPOSEvolution, SPOSSupernetTrainer, SPOSSupernetTrainingMutator
from netcarve.compat.nni.trainer import Trainer
from netcarve.compat.nni.utils import AverageMeter, AverageMeterGroup, to_device

__all__ = [
    "ArchitectureCheckpoint",
    "AverageMeter",
    "AverageMeterGroup",
    "Callback",
    "DartsMutator",
    "DartsTrainer",
    "EnasMutator",
    "EnasTrainer",
    "FixedArchitecture",
    "InputChoice",
    "LRSchedulerCallback",
    "LayerChoice",
    "ModelCheckpoint",
    "MutableScope",
    "Mutator",
    "PdartsMutator",
    "PdartsTrainer",
    "RandomMutator",
    "SPOSEvolution",
    "SPOSSupernetTrainer",
    "SPOSSupernetTrainingMutator",
    "Trainer",
    "apply_fixed_architecture",
    "get_and_apply_next_architecture",
    "report_final_result",
    "report_intermediate_result",
    "to_device",
]
