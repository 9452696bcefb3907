apiVersion: batch/v1
kind: Job
metadata:
  name: head
spec:
  template:
    metadata:
      labels: {app.kubernetes.io/component: head}
    spec:
      containers:
        - name: splitfl
          args: [party, --role, head, -c, job/job.yaml, -c, kit/site.yaml, --out, run, --must-finish,
                 --set, "parties.head.health=0.0.0.0:7410"]
          volumeMounts:
            - {name: data, mountPath: /home/splitfl/data, readOnly: true}
      volumes:
        - name: kit
          secret: {secretName: splitfl-head, defaultMode: 0440}
        - name: run
          persistentVolumeClaim: {claimName: splitfl-head}
        - name: data
          persistentVolumeClaim: {claimName: splitfl-data, readOnly: true}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: splitfl-head
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests: {storage: 20Gi}
