# Dagster's settings. `source local.env` and marin-assets put them into a DAGSTER_HOME that has none, which is the
# git-ignored .dagster/ unless you set it. All of Dagster's state lives there, and deleting it loses no artifact.

telemetry:
  enabled: false

# A worker's output goes to its attempt's log in the store and to the run's event log. Capturing it a third time would
# take the terminal away from the progress bar.
compute_logs:
  module: dagster._core.storage.noop_compute_log_manager
  class: NoOpComputeLogManager

nux:
  enabled: false

# A run that crashed is tried again, and resumes. One whose step failed is not: that would only fail the same way.
run_retries:
  enabled: true
  max_retries: 2
  retry_on_asset_or_op_failure: false

# Each run may fill the machine, so runs that nobody asked for by hand take turns.
concurrency:
  runs:
    max_concurrent_runs: 8
    tag_concurrency_limits:
      - key: marin/automation
        limit: 1
