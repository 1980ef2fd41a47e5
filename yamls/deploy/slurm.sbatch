#!/bin/bash
# sbatch yamls/deploy/slurm.sbatch
# "Deploy" in docs/guides/preemption.md says what to change.
#SBATCH --job-name=my-run
#SBATCH --nodes=1
#SBATCH --ntasks=1
#SBATCH --gpus-per-node=4
#SBATCH --cpus-per-task=16
#SBATCH --mem=64G
#SBATCH --time=04:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=B:USR1@120

# The job ends when this shell does, so it passes signals on instead of dying of them.
trap 'kill -TERM $! 2>/dev/null' TERM USR1

# Not under srun, which answers a SIGTERM by sending its tasks SIGKILL.
composer-ft run curriculum.yaml --nproc 4 save_folder="$SLURM_SUBMIT_DIR/runs/my-run" \
    hang_timeout=20min max_attempts_without_progress=10 notice=120 &

# Each signal cuts a wait short.
while kill -0 $! 2>/dev/null; do wait $!; done
wait $!
code=$?

# scancel also leads to 75, but the job is no longer RUNNING by then.
if ((code == 75)) && [[ $(scontrol show job "$SLURM_JOB_ID") == *JobState=RUNNING* ]]; then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$code"
