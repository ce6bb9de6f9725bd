#!/usr/bin/env bash
# Creates the two service accounts of a TPU-VM deployment, with what each needs and no more.
# Run it again to add a bucket, or to bring the roles up to date.
#
#   deploy/tpu-vm/iam.sh PROJECT BUCKET...
set -euo pipefail
: "${2:?usage: iam.sh PROJECT BUCKET...}"
project=$1
shift
number=$(gcloud projects describe "$project" --format='value(projectNumber)')

account() { echo "$1@$project.iam.gserviceaccount.com"; }
role() {
  local action=create deleted
  if deleted=$(gcloud iam roles describe "$1" --project="$project" --format='value(deleted)' 2> /dev/null); then
    action=update
    # A deleted role keeps its name, so it cannot be created anew.
    if [[ $deleted == True ]]; then gcloud iam roles undelete "$1" --project="$project"; fi
  fi
  gcloud iam roles "$action" "$1" --project="$project" --permissions="$2"
}
grant() {
  gcloud projects add-iam-policy-binding "$project" --member="serviceAccount:$(account "$1")" --role="$2" \
    --condition="${3:-None}"
}
our_secrets="title=marin-secrets,expression=resource.name.startsWith('projects/$number/secrets/marin-')"

gcloud services enable tpu.googleapis.com secretmanager.googleapis.com --project="$project"
for name in marin-coordinator marin-worker; do
  gcloud iam service-accounts describe "$(account "$name")" --project="$project" &> /dev/null \
    || gcloud iam service-accounts create "$name" --project="$project"
  # The second role lets it see the bucket's region, and whether it has soft delete on.
  for storage_role in roles/storage.objectUser roles/storage.legacyBucketReader; do
    for bucket in "$@"; do
      gcloud storage buckets add-iam-policy-binding "gs://${bucket#gs://}" --role="$storage_role" \
        --member="serviceAccount:$(account "$name")"
    done
  done
done

# The coordinator makes and deletes slices that run as the worker, and keeps each job's variables in a secret.
role marinCoordinator "tpu.nodes.create,tpu.nodes.delete,tpu.nodes.get,tpu.nodes.list,tpu.operations.get,\
tpu.acceleratortypes.get,tpu.locations.list,secretmanager.secrets.create"
role marinSecrets secretmanager.secrets.delete,secretmanager.versions.add,secretmanager.versions.access
grant marin-coordinator "projects/$project/roles/marinCoordinator"
grant marin-coordinator "projects/$project/roles/marinSecrets" "$our_secrets"
gcloud iam service-accounts add-iam-policy-binding "$(account marin-worker)" --project="$project" \
  --member="serviceAccount:$(account marin-coordinator)" --role=roles/iam.serviceAccountUser

# A worker reads its job's secret, and its watchdog deletes its slice when the coordinator is lost.
role marinWatchdog tpu.nodes.delete
grant marin-worker "projects/$project/roles/marinWatchdog"
grant marin-worker roles/secretmanager.secretAccessor "$our_secrets"
grant marin-worker roles/logging.logWriter
grant marin-worker roles/monitoring.metricWriter
