"""The number formats of weights and data. ``table`` lists them, and the other modules pack them."""
