"""ResNets (He et al., 2016) as a space, carved out of ImageNet weights."""
