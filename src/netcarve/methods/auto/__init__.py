"""The default method, which first chooses what kind of run suits the data, and then carries that out.

plan        Before decoding: the weights that can be had, the time, and the size to decode at.
selection   The steps below in their order, and the winner that comes of them.
survey      Which changes leave the pictures' classes alone, by the tests of `symmetry`.
backbone    The candidates that one pretrained network offers within the limits, and their features.
probes      Scores candidates by those features, with the formulas of `portfolio`.
checks      Measures a candidate's latency or footprint, and what int8 costs it.
trials      Trains the best few briefly.
inputs      For a microcontroller: gray or colour, and the resolution of a network from scratch.
recipes     How a candidate trains, given the evidence.
lessons     Decides whether a `teacher` is of use, and collects what it makes of the pictures.
record      What was tried and why the winner won, for the user.
fine_tune   The winner's training, if it is pretrained. If not, the run goes on as `carve`.
"""
