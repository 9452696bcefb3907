apiVersion: batch/v1
kind: Job
metadata:
  name: backbone
spec:
  template:
    metadata:
      labels: {app.kubernetes.io/component: backbone}
    spec:
      containers:
        - name: splitfl
          args: [party, --role, backbone, -c, job/job.yaml, -c, kit/site.yaml, --out, run, --must-finish,
                 --set, "parties.backbone.health=0.0.0.0:7410"]
      volumes:
        - name: kit
          secret: {secretName: splitfl-backbone, defaultMode: 0440}
        - name: run
          persistentVolumeClaim: {claimName: splitfl-backbone}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: splitfl-backbone
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests: {storage: 100Gi}
---
apiVersion: v1
kind: Service
metadata:
  name: backbone
spec:
  type: LoadBalancer
  selector: {app.kubernetes.io/name: splitfl, app.kubernetes.io/component: backbone}
  ports: [{name: link, port: 7401}]
