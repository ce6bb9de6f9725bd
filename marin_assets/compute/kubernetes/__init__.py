"""The Kubernetes back end: a job is an Indexed Job with a pod for each host."""
