"""A user's space, method and searcher, written against the manual of fee178d. They must keep working as they are."""

from torch import nn

from netcarve.methods import Searcher, SinglePath
from netcarve.space import LayerChoice


def build(input_shape, classes, channels=4):
    def unit(kernel):
        conv = nn.Conv2d(channels, channels, kernel, padding=kernel // 2, bias=False)
        return nn.Sequential(conv, nn.BatchNorm2d(channels), nn.ReLU())

    layers = [LayerChoice({"k1": unit(1), "k3": unit(3), "skip": nn.Identity()}, label) for label in "ab"]
    stem = nn.Conv2d(input_shape[0], channels, 3, padding=1)
    return nn.Sequential(stem, *layers, nn.AdaptiveMaxPool2d(1), nn.Flatten(), nn.Linear(channels, classes))


class Climber(Searcher):
    generation = 2

    def candidates(self, scores, dice):
        yield from super().candidates(scores, dice=dice)
        if scores:
            best = max(scores, key=scores.get)
            changes = [{label: value} for label, values in self.options.items() for value in values]
            for change in dice.sample(changes, len(changes)):
                yield best | change


class TakingTurns(SinglePath):
    """Deals each choice from a shuffled deck, apart from one uniform path in every few steps."""

    defaults = {"uniform_every": 4}
    searcher = Climber
    # Everyday names, which the release left free for a subclass's own use.
    board = check = entry = network = prior = restore = score = share = None

    def path(self, dice):
        if self.step % self.options["uniform_every"] == 0:
            return super().path(dice=dice)
        for label, values in self.choices.items():
            if not self.state.get(label):
                self.state[label] = dice.sample(list(values), len(values))
        return {label: self.state[label].pop() for label in self.choices}

    def after_step(self, path, loss):
        super().after_step(path=path, loss=loss)
        self.state["total_loss"] = self.state.get("total_loss", 0) + loss.detach()
