"""Transfer in the `resnet` space. It serves the runs and architectures of that space, which `cuts` has succeeded."""
