"""Loading a model, scoring and generating. It works on paths and arrays, without a store."""
