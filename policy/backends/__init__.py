"""The ways of sampling turns. `factory.open_generator` makes them."""
