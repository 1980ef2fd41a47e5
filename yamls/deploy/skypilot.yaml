# From the root of a clone: sky jobs launch yamls/deploy/skypilot.yaml
# "Deploy" in docs/guides/preemption.md says what to change.
name: my-run
workdir: .

resources:
  infra: gcp  # One cloud, since spot_notices names one.
  accelerators: L4:4
  use_spot: true
  job_recovery:
    recover_on_exit_codes: [75]  # The run may exit before the machine goes, which would count as a failure.

file_mounts:
  /runs:
    source: gs://my-training-runs
    mode: MOUNT  # Not MOUNT_CACHED, whose pending uploads are lost with the machine.

# The image's Python may be older than 3.11.
setup: |
  set -e
  pip install uv
  uv venv --allow-existing --python 3.11 ~/train-env
  uv pip install --python ~/train-env/bin/python .

run: |
  ~/train-env/bin/composer-ft run curriculum.yaml --nproc "$SKYPILOT_NUM_GPUS_PER_NODE" \
    save_folder=/runs/my-run spot_notices=gcp hang_timeout=20min max_attempts_without_progress=10
