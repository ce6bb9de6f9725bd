"""Running one attempt's workers: on this machine, on Kubernetes or on TPU VMs."""
