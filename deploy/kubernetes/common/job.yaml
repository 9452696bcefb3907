apiVersion: batch/v1
kind: Job
metadata:
  name: any
spec:
  # A pod that fails is replaced, and the run goes on from its last checkpoint.
  backoffLimit: 20
  podReplacementPolicy: Failed
  podFailurePolicy:
    rules:
      - action: Ignore
        onPodConditions: [{type: DisruptionTarget, status: "True"}]
      # Wrong input stays wrong.
      - action: FailJob
        onExitCodes: {containerName: splitfl, operator: In, values: [2]}
  template:
    metadata:
      labels: {app.kubernetes.io/name: splitfl}
    spec:
      restartPolicy: Never
      # Time to finish a step and write a checkpoint.
      terminationGracePeriodSeconds: 300
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: splitfl
          image: splitfl
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          # It never gives up: a download, a warm-up or an audit comes before the port opens, and may take hours.
          startupProbe:
            grpc: {port: 7410}
            periodSeconds: 2
            failureThreshold: 1000000000
          # Patient: a framework that is compiling can keep the answer waiting.
          livenessProbe:
            grpc: {port: 7410}
            periodSeconds: 60
            timeoutSeconds: 30
            failureThreshold: 10
          volumeMounts:
            - {name: job, mountPath: /home/splitfl/job, readOnly: true}
            - {name: kit, mountPath: /home/splitfl/kit, readOnly: true}
            - {name: run, mountPath: /home/splitfl/run}
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - name: job
          configMap: {name: splitfl-job}
        # A container's own is 64 MB, which is too small for NCCL.
        - name: shm
          emptyDir: {medium: Memory, sizeLimit: 2Gi}
