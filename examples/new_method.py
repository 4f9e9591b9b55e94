"""A new search method in one file: it scores a network by its validation loss after a few steps of training.

    netcarve search demo --method examples/new_method.py:ShortTraining --max-macs 1M --time 2m

To build it in as `--method short`, move this file to src/netcarve/methods/ and add one line to `METHODS` in
src/netcarve/methods/catalogue.py:

    "short": ShortTraining,
"""

from netcarve.methods import Method, Score


class ShortTraining(Method):
    defaults = {"steps": 20, "evaluations": 12}  # options, for --set
    search_share = 0.4  # of the budget. The winner trains from scratch for the rest.

    def score(self, candidate):
        network = self.space.network(self.space.resolve(candidate))
        accuracy, loss = self.train_and_evaluate(network, self.options["steps"])
        return Score(-loss, accuracy, loss)
