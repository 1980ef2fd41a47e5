# kubectl apply -f yamls/deploy/kubernetes-elastic.yaml
# "Shrink and grow" in docs/guides/elastic.md says what to change.
apiVersion: batch/v1
kind: Job
metadata:
  name: my-run
spec:
  parallelism: 4  # As many as the most of --nnodes. The run trains on those that find a machine.
  completions: 4
  backoffLimit: 12
  podFailurePolicy:
    rules:  # As in kubernetes-job.yaml.
      - action: Ignore
        onPodConditions: [{type: DisruptionTarget, status: "True"}]
      - action: Ignore
        onExitCodes: {containerName: train, operator: In, values: [75]}
      - action: FailJob
        onExitCodes: {containerName: train, operator: In, values: [1, 2]}
  template:
    spec:
      restartPolicy: Never
      terminationGracePeriodSeconds: 120
      containers:
        - name: train
          image: my-training-image:1
          command: [composer-ft, run, /app/curriculum.yaml, --nproc, "4", --nnodes, "1:4",
                    --rdzv-endpoint, "my-run-rendezvous:29400", --rdzv-conf, is_host=false, --local-addr, $(POD_IP),
                    rank_invariant=true, deterministic_mode=true, hang_timeout=20min,
                    max_attempts_without_progress=10, notice=120, save_folder=/runs/my-run]
          env:
            - {name: POD_IP, valueFrom: {fieldRef: {fieldPath: status.podIP}}}
          resources:
            requests: {cpu: "16", memory: 64Gi}
            limits: {memory: 64Gi, nvidia.com/gpu: 4}
          volumeMounts:
            - {name: runs, mountPath: /runs}
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - name: runs  # The claim must be ReadWriteMany.
          persistentVolumeClaim: {claimName: training-runs}
        - name: shm
          emptyDir: {medium: Memory, sizeLimit: 16Gi}
---
# Where the machines meet. It needs no GPU, so put it on a node that is not preempted.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: my-run-rendezvous
spec:
  selector:
    matchLabels: {app: my-run-rendezvous}
  template:
    metadata:
      labels: {app: my-run-rendezvous}
    spec:
      containers:
        - name: store
          image: my-training-image:1
          command:
            - python
            - -c
            - import signal, torch; store = torch.distributed.TCPStore("localhost", 29400, is_master=True); signal.pause()
          resources:
            requests: {cpu: 100m, memory: 1Gi}
---
apiVersion: v1
kind: Service
metadata:
  name: my-run-rendezvous
spec:
  selector: {app: my-run-rendezvous}
  ports: [{port: 29400}]
