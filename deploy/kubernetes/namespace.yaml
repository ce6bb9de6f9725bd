apiVersion: v1
kind: Namespace
metadata:
  name: marin
  labels:
    # Whoever may create a Job here can then still not make a privileged pod, or mount a node's disk.
    pod-security.kubernetes.io/enforce: baseline
