run_launcher:
  module: dagster_k8s
  class: K8sRunLauncher
  config:
    job_namespace: marin
    service_account_name: marin-coordinator
    dagster_home: /etc/marin
    instance_config_map: marin-files
    postgres_password_secret: marin-postgres
    env_config_maps: [marin-settings]
    volumes: [{name: files, configMap: {name: marin-files}}]
    volume_mounts: [{name: files, mountPath: /etc/marin, readOnly: true}]
    labels: {marin/role: dagster}
    resources:
      requests: {cpu: 250m, memory: 1Gi}
    run_k8s_config:
      container_config:
        env_from: [{secret_ref: {name: marin-env, optional: true}}]
        security_context: {allow_privilege_escalation: false, capabilities: {drop: [ALL]}}
      pod_spec_config:
        enable_service_links: false
        security_context: {run_as_non_root: true, seccomp_profile: {type: RuntimeDefault}}
        termination_grace_period_seconds: 330
      pod_template_spec_metadata:
        annotations: {cluster-autoscaler.kubernetes.io/safe-to-evict: "false"}
      job_spec_config:
        ttl_seconds_after_finished: 86400

storage:
  postgres:
    postgres_db:
      scheme: postgresql+psycopg2
      hostname: marin-postgres
      db_name: dagster
      username: dagster
      password: {env: DAGSTER_PG_PASSWORD}

# Workers' output is in each run's event log, and in each attempt's log in the store.
compute_logs:
  module: dagster._core.storage.noop_compute_log_manager
  class: NoOpComputeLogManager

local_artifact_storage:
  module: dagster._core.storage.root
  class: LocalArtifactStorage
  config: {base_dir: /tmp/dagster}

telemetry:
  enabled: false

nux:
  enabled: false

# A run whose coordinator died is noticed, tried again, and resumes. One whose step failed is not.
run_monitoring:
  enabled: true
  poll_interval_seconds: 30
  start_timeout_seconds: 900
  cancel_timeout_seconds: 360 # Workers have 300 seconds to save.
run_retries:
  enabled: true
  max_retries: 2
  retry_on_asset_or_op_failure: false

concurrency:
  runs:
    max_concurrent_runs: 16
