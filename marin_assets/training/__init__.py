"""The training loop, its objectives, optimizers and saved states. It works on paths and arrays, without a store."""
