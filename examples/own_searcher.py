"""A searcher of your own: here, one that tries the neighbours of the best candidate so far.

netcarve search demo --searcher examples/own_searcher.py:Climber --time 2m
"""

from netcarve.methods import Searcher


class Climber(Searcher):
    def candidates(self, scores, rng):
        if len(scores) >= 4:  # until then it offers nothing, and gets random candidates
            best = max(scores, key=scores.get)
            changes = [{label: value} for label, values in self.options.items() for value in values]
            for change in rng.sample(changes, len(changes)):
                yield best | change
