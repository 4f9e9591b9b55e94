"""The built-in methods by name."""

from netcarve.methods.base import Method
from netcarve.methods.carve.method import Carve
from netcarve.methods.darts.beta_darts import BetaDarts
from netcarve.methods.darts.darts_pt import DartsPt
from netcarve.methods.darts.drnas import DrNas
from netcarve.methods.darts.gdas import Gdas
from netcarve.methods.darts.method import Darts
from netcarve.methods.darts.pcdarts import PcDarts
from netcarve.methods.darts.pdarts import PDarts
from netcarve.methods.darts.proxyless import Proxyless
from netcarve.methods.oneshot.enas import Enas
from netcarve.methods.oneshot.fairnas import FairNas
from netcarve.methods.oneshot.sandwich import Sandwich
from netcarve.methods.oneshot.single_path import SinglePath
from netcarve.methods.transfer.method import Transfer
from netcarve.methods.zero_cost import MostMacs, MostParams, Naswot, SynFlow

AUTO = "auto"  # the default, which chooses whether the run goes on as `CARVE` or as `FINE_TUNE`
CARVE = "carve"
FINE_TUNE = "fine_tune"
TRANSFER = "transfer"
TRAIN = "train"  # what a run's settings call the method of `netcarve train`
UPDATE = "update"  # the same from the weights of an earlier run, unless that was a `FINE_TUNE`
METHODS: dict[str, type[Method]] = {
    "carve": Carve,
    "transfer": Transfer,
    "spos": SinglePath,
    "fairnas": FairNas,
    "sandwich": Sandwich,
    "enas": Enas,
    "darts": Darts,
    "pcdarts": PcDarts,
    "pdarts": PDarts,
    "betadarts": BetaDarts,
    "dartspt": DartsPt,
    "drnas": DrNas,
    "gdas": Gdas,
    "proxyless": Proxyless,
    "naswot": Naswot,
    "synflow": SynFlow,
    "params": MostParams,
    "macs": MostMacs,
}
