# Dagster and its Postgres in the namespace `marin`. docs/deploying.md has the steps.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: marin

resources:
  - namespace.yaml
  - rbac.yaml
  - postgres.yaml
  - code-location.yaml
  - daemon.yaml
  - webserver.yaml
  - network-policy.yaml

images:
  - name: marin-assets
    newName: marin-assets # Where you pushed it. Workers take theirs from config/marin.yaml.
    newTag: cpu

configMapGenerator:
  - name: marin-files
    files: [config/dagster.yaml, config/workspace.yaml, config/marin.yaml]
  - name: marin-settings
    literals:
      - DAGSTER_HOME=/etc/marin
      - MARIN_CONFIG=/etc/marin/marin.yaml
      - MARIN_COMPUTE=kubernetes
      - MARIN_EXPERIMENTS=quickstart
      - MARIN_USER=dagster

generatorOptions:
  disableNameSuffixHash: true # config/dagster.yaml names them.

# Runs start from the image that the code location has.
replacements:
  - source: {kind: Deployment, name: marin-code, fieldPath: spec.template.spec.containers.0.image}
    targets:
      - select: {kind: Deployment, name: marin-code}
        fieldPaths: ["spec.template.spec.containers.0.env.[name=DAGSTER_CURRENT_IMAGE].value"]
