"""The Slurm back end: each job is a batch job with one task for each worker."""
