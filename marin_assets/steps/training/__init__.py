"""Carrying out `train_lm`: this is where the store, the data and the model meet."""
