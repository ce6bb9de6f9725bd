"""The TPU-VM back end: a job is a queued resource of the Cloud TPU API."""
