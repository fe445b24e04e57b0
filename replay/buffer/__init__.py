"""Which recorded episodes may be trained on, and drawing them."""
