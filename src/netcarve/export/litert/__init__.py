"""Turns a network into a .tflite file, without TensorFlow.

operations    The form in between: a list of LiteRT's built-in operations.
conversion    Follows one picture through the network, and notes an operation for each of PyTorch's.
folding       Merges batch norms and activations into their neighbours, and settles the padding.
simulation    Runs that list in PyTorch.
equalising    Rescales a feature map's channels to similar ranges, where the layers on both sides can absorb that.
quantising    Chooses the 8-bit grids, and runs the list as an int8 file will. That form can be trained.
flatbuffer    Writes the file.
interpreters  Runs it in LiteRT, and in LiteRT for Microcontrollers.
"""
