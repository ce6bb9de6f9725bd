"""A deployed Dagster: submitting to it, following its runs, and launching them."""
