# The deployment's .marin.yaml. It is a ConfigMap, so it must hold no secret: put those in the Secret marin-env, and
# list their names under `env`, without values. WANDB_API_KEY and HF_TOKEN need no listing.
clusters:
  main:
    backend: kubernetes
    namespace: marin
    image: marin-assets:{platform} # Where you pushed it.
    cloud: gke
    coordinator: {cpu: 1, memory: 2g}
    pod: {serviceAccountName: marin-worker}
    regions:
      us-central1:
        prefix: gs://your-bucket/marin
