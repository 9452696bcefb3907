apiVersion: batch/v1
kind: Job
metadata:
  name: embedding
spec:
  template:
    metadata:
      labels: {app.kubernetes.io/component: embedding}
    spec:
      containers:
        - name: splitfl
          args: [party, --role, embedding, -c, job/job.yaml, -c, kit/site.yaml, --out, run, --must-finish,
                 --set, "parties.embedding.health=0.0.0.0:7410"]
          volumeMounts:
            - {name: data, mountPath: /home/splitfl/data, readOnly: true}
      volumes:
        - name: kit
          secret: {secretName: splitfl-embedding, defaultMode: 0440}
        - name: run
          persistentVolumeClaim: {claimName: splitfl-embedding}
        - name: data
          persistentVolumeClaim: {claimName: splitfl-data, readOnly: true}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: splitfl-embedding
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests: {storage: 20Gi}
---
apiVersion: v1
kind: Service
metadata:
  name: embedding
spec:
  type: ClusterIP
  selector: {app.kubernetes.io/name: splitfl, app.kubernetes.io/component: embedding}
  ports: [{name: link, port: 7402}]
