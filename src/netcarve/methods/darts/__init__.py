"""DARTS and its successors: the methods that learn a distribution over each choice."""
