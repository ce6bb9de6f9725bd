# Dagster on one small VM, whose steps get TPU VMs. Copy this into DAGSTER_HOME. docs/deploying.md has the steps.
run_launcher:
  module: marin_assets
  class: TpuVmRunLauncher
  config: {} # It may name a `cluster` and a `region` of .marin.yaml. By default it takes the only tpu-vm cluster.

compute_logs:
  module: dagster_gcp.gcs.compute_log_manager
  class: GCSComputeLogManager
  config:
    bucket: {env: DAGSTER_LOG_BUCKET}
    prefix: dagster-logs
    upload_interval: 60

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
