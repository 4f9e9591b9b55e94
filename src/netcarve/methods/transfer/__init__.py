"""The method for pretrained weights."""
