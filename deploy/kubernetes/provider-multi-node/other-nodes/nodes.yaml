# The nodes after the first. They store nothing: rank 0 sends them their share of the weights.
apiVersion: batch/v1
kind: Job
metadata:
  name: backbone-nodes
spec:
  completionMode: Indexed
  completions: 1
  parallelism: 1
  template:
    metadata:
      labels: {app.kubernetes.io/component: backbone-nodes}
    spec:
      containers:
        - name: splitfl
          args: [party, --role, backbone, -c, job/job.yaml, -c, kit/site.yaml, --out, run]
      volumes:
        - name: kit
          secret: {secretName: splitfl-backbone, defaultMode: 0440}
        - name: run
          emptyDir: {}
