"""Building a graph, an artifact, an attempt and its workers. This knows nothing of Dagster."""
