# kubectl apply -f yamls/deploy/kubernetes-job.yaml
# "Deploy" in docs/guides/preemption.md says what to change.
apiVersion: batch/v1
kind: Job
metadata:
  name: my-run
spec:
  backoffLimit: 3  # Only for what no rule below matches, such as a kill for memory.
  podReplacementPolicy: Failed  # The next pod waits until the old one has saved and gone.
  podFailurePolicy:
    rules:  # The first match decides.
      - action: Ignore  # Evicted, preempted or drained, whatever the exit code.
        onPodConditions: [{type: DisruptionTarget, status: "True"}]
      - action: Ignore  # Stopped, stalled, or without its storage. The run itself caps futile restarts.
        onExitCodes: {containerName: train, operator: In, values: [75]}
      - action: FailJob  # A mistake in the file (1) or the command (2), which a restart would repeat.
        onExitCodes: {containerName: train, operator: In, values: [1, 2]}
  template:
    spec:
      restartPolicy: Never  # podFailurePolicy requires it.
      terminationGracePeriodSeconds: 120  # One step and one save must fit.
      containers:
        - name: train
          image: my-training-image:1
          # No shell in front: only PID 1 gets the SIGTERM.
          command: [composer-ft, run, /app/curriculum.yaml, --nproc, "4", hang_timeout=20min,
                    max_attempts_without_progress=10, notice=120, save_folder=/runs/my-run]
          resources:
            requests: {cpu: "16", memory: 64Gi}
            limits: {memory: 64Gi, nvidia.com/gpu: 4}  # As many GPUs as --nproc.
          volumeMounts:
            - {name: runs, mountPath: /runs}
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - name: runs  # Create the claim separately, so that `kubectl delete -f` spares the checkpoints.
          persistentVolumeClaim: {claimName: training-runs}
        - name: shm  # Loader workers and NCCL outgrow a container's default 64 MiB.
          emptyDir: {medium: Memory, sizeLimit: 16Gi}
