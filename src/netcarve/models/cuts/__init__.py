"""The space of the networks that can be cut from any trained network.

A *cut* is the network without some of its channels, residual blocks, last stages or resolution. `recording` runs
the network and notes its operations, and `steps` rewrites those as a graph of a few kinds of step. `channels` and
`structure` find what can be taken out of that graph, and `trace` holds the result. `building` and `costs` give a
cut's module and its cost, `shrinking` chooses cuts, and `space` is what a run sees of all this.
"""
