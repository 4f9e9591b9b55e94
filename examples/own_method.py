"""A method of your own: here, one that trains every candidate of a choice equally often.

netcarve search demo --method examples/own_method.py:TakingTurns --time 2m
"""

from netcarve.methods import SinglePath


class TakingTurns(SinglePath):
    defaults = {"repeats": 1}  # an option, for --set

    def path(self, rng):
        """Each choice deals from a shuffled deck. The decks are in `state`, so a resumed run has them."""
        for label, values in self.choices.items():
            if not self.state.get(label):
                deck = list(values) * self.options["repeats"]
                self.state[label] = rng.sample(deck, len(deck))
        return {label: self.state[label].pop() for label in self.choices}
