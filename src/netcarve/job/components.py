"""Finds the method, the space and the searcher that a run names, and builds them and their context."""

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from netcarve.data.batches import Feed
from netcarve.data.dataset import CLASSES
from netcarve.errors import InputError
from netcarve.job.request import ANY_BACKBONE, Request
from netcarve.job.settings import Settings
from netcarve.limits import Limits
from netcarve.methods import Method, Searcher
from netcarve.methods.auto.fine_tune import FineTune
from netcarve.methods.carve.method import Carve, GivenElasticNetwork
from netcarve.methods.catalogue import AUTO, FINE_TUNE, METHODS, TRAIN, TRANSFER, UPDATE
from netcarve.methods.darts.paper import PaperSearch, PaperTraining
from netcarve.methods.given import GivenNetwork
from netcarve.methods.options import split_options
from netcarve.methods.resnet_transfer.method import ResNetTransfer
from netcarve.methods.searchers import SEARCHERS
from netcarve.methods.transfer.method import Transfer
from netcarve.models import own
from netcarve.models.catalogue import space_called
from netcarve.models.cuts.original import Original
from netcarve.models.cuts.space import CutSpace
from netcarve.models.elastic.space import ElasticSpace
from netcarve.models.pretrained import load_backbone, load_model
from netcarve.models.resnet.space import ResNetSpace
from netcarve.models.resnet.weights import Weights, fetch
from netcarve.models.space import Shapes, Space
from netcarve.own_code import IN_PYTHON, is_reference
from netcarve.tasks import Classification
from netcarve.tasks.catalogue import TASKS
from netcarve.training.clock import Clock
from netcarve.training.context import Context


class Components:
    """The classes and the options of a run. Creating this refuses what can be refused without the data."""

    def __init__(self, request: Request) -> None:
        self.request = request
        is_undecided = request.method == AUTO or request.pretrained in ("auto", ANY_BACKBONE)
        self.weights_source = None if is_undecided else request.pretrained
        self.space_class = space_called(request.space)
        if self.space_class is own.OwnSpace:
            self.space_class = own.space_class(request.own("space"))
        self.method_class = self._find_method()
        self.method_class.check_usable(self.space_class)
        self._require_fit_for_task()
        self.searcher = request.part("searcher", SEARCHERS, Searcher) if request.searcher else None
        if self.searcher and not self.method_class.searcher:
            raise InputError(
                f"The method {request.method} learns its pick, and has no use for --searcher. Leave it out."
            )
        self.options, self.space_options = self._split_options()
        self._spaces: dict[str, Space] = {}
        self._originals: dict[tuple, Original] = {}
        self._backbones: dict[tuple[str, int], Original] = {}

    def after_planning(self, settings: Settings) -> "Components":
        """Return those that the plan ended with. It may have chosen pretrained weights, or not to search."""
        is_undecided = settings.method == AUTO
        if settings.method == self.request.method and (is_undecided or self.request.pretrained != ANY_BACKBONE):
            return self
        pretrained = settings.pretrained["source"] if settings.pretrained else None
        planned = Components(
            replace(self.request, method=settings.method, space=settings.space, searcher=None, pretrained=pretrained)
        )
        planned._backbones = {key: backbone for key, backbone in self._backbones.items() if key[0] == pretrained}
        self._backbones = {}  # frees those that lost
        return planned

    def _find_method(self) -> type[Method]:
        request = self.request
        if request.paper:
            return PaperTraining if request.method == TRAIN else PaperSearch
        if request.method == AUTO:
            return Carve  # unless its selection chooses pretrained weights
        if request.method == FINE_TUNE:
            return FineTune
        if request.method == UPDATE:
            return GivenNetwork
        if request.method in (TRAIN, TRANSFER) and self.space_class is ResNetSpace and self.weights_source:
            return ResNetTransfer
        if request.method == TRAIN:
            if self.space_class is CutSpace:
                return Transfer
            return GivenElasticNetwork if self.space_class is ElasticSpace else GivenNetwork
        return request.part("method", METHODS, Method)

    def _require_fit_for_task(self) -> None:
        request = self.request
        kind = request.task_class.label_kind
        if kind != CLASSES and not issubclass(request.task_class, TASKS.get(kind, Classification)):
            raise InputError(
                f"The task {request.task} has no classes, so it must derive from MultiLabel or Regression."
            )
        needs_classes = {
            f"The space {request.space}": self.space_class.info.scores != "logits",
            "--unlabelled": request.unlabelled,
            "--teacher": request.teacher not in (None, "auto"),
            "--metric": request.metric,
        }
        for what, is_asked in needs_classes.items():
            if is_asked and kind != CLASSES:
                raise InputError(f"{what} needs one class for each picture, and --task {kind} has none. Leave it out.")

    def _split_options(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """Return all the method's options, and those that were given for the space."""
        info = self.space_class.info
        space_defaults = info.defaults
        if isinstance(self.request.arch, dict):
            space_defaults = {key: value for key, value in space_defaults.items() if key not in info.for_search}
        defaults = self.method_class.all_defaults()
        given, space_options = split_options(self.request.options, defaults, space_defaults)
        if not 0 < given.get("share", 1) <= 1:
            raise InputError(f"share is the search's part of the budget, above 0 and at most 1, not {given['share']}.")
        return defaults | given, space_options

    @functools.cached_property
    def weights(self) -> Weights | None:
        """The pretrained weights of the `resnet` space."""
        return fetch(self.weights_source) if self.weights_source and self.space_class is ResNetSpace else None

    def original(self, shapes: Shapes) -> Original:
        """Return the trained network of the `cuts` space. It is loaded again only for shapes that may change it."""
        request = self.request
        channels = shapes.input_shape[0]
        if self.weights_source:
            return self.backbone(self.weights_source, channels)
        source = request.model or ""
        is_users_code = is_reference(source) or source.startswith(IN_PYTHON)
        key = shapes if is_users_code else (channels, shapes.classes)
        if key not in self._originals:
            pretrained = load_model(request.objects.get("model", source), request.weights, shapes)
            self._originals = {key: Original(pretrained)}
        return self._originals[key]

    def backbone(self, source: str, channels: int) -> Original:
        """Return a backbone for pictures of so many channels. It is loaded and traced only once."""
        if (source, channels) not in self._backbones:
            self._backbones[source, channels] = Original(load_backbone(source, channels))
        return self._backbones[source, channels]

    def about_weights(self, shapes: Shapes) -> dict[str, str] | None:
        """Return the source, the licence and the checksum of the weights that the run starts from."""
        if self.space_class is CutSpace:
            return self.original(shapes).pretrained.about
        return self.weights.about if self.weights else None

    def create_space(self, shapes: Shapes, limits: Limits, options: dict[str, Any]) -> Space:
        """Return the same object for the same arguments, since a space remembers what it has measured."""
        key = repr((shapes, limits, options))
        if key not in self._spaces:
            if self.space_class is CutSpace:
                self._spaces[key] = CutSpace(shapes, limits, options, self.original(shapes))
            elif self.weights:
                self._spaces[key] = ResNetSpace(shapes, limits, options, self.weights)
            else:
                self._spaces[key] = self.space_class(shapes, limits, options)
        return self._spaces[key]

    def space(self, settings: Settings) -> Space:
        about = self.about_weights(settings.data.shapes)
        if about and settings.pretrained and settings.pretrained["sha256"] != about["sha256"]:
            source = self.request.weights or about["source"]
            raise InputError(f"The weights {source} have changed since the run began. Put them back, or start anew.")
        space = self.create_space(settings.data.shapes, settings.limits, settings.space_options)
        if isinstance(space, CutSpace):
            space.require_own(settings.shortlist[0])
        return space

    def create_method(self, settings: Settings, context: Context) -> Method:
        method = self.method_class(self.space(settings), context, settings.options)
        method.searcher = self.searcher or method.searcher
        return method


def create_context(settings: Settings, feeds: Sequence[Feed], clock: Clock) -> Context:
    """Return the context of a whole run, from its training and validation feeds."""
    train, validation = (settings.data.weighted(feed) for feed in feeds)
    return Context(
        train=train,
        validation=validation,
        task=settings.task,
        runtime=settings.runtime,
        recipe=settings.recipe,
        memory=settings.memory,
        seed=settings.request.seed,
        clock=clock,
        stage_memory=settings.stage_memory,
        shortlist=settings.shortlist,
    )
