apiVersion: apps/v1
kind: Deployment
metadata:
  name: splitfl-provider
spec:
  # One service at a time may hold the volume.
  replicas: 1
  strategy: {type: Recreate}
  selector:
    matchLabels: {app.kubernetes.io/name: splitfl, app.kubernetes.io/component: provider}
  template:
    metadata:
      labels: {app.kubernetes.io/name: splitfl, app.kubernetes.io/component: provider}
    spec:
      serviceAccountName: splitfl-provider
      enableServiceLinks: false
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
          args: [provider, --listen, "0.0.0.0:7401", --out, run/provider, -c, policy/policy.yaml]
          env:
            # The cache that jobs' pods use too.
            - {name: HF_HUB_CACHE, value: /home/splitfl/run/provider/hub-cache}
          envFrom:
            - secretRef: {name: splitfl-hub, optional: true}
          resources:
            requests: {cpu: "1", memory: 1Gi}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          # The port takes only mutual TLS, which a probe cannot speak.
          readinessProbe:
            tcpSocket: {port: 7401}
          volumeMounts:
            - {name: policy, mountPath: /home/splitfl/policy, readOnly: true}
            - {name: run, mountPath: /home/splitfl/run}
      volumes:
        - name: policy
          configMap: {name: splitfl-policy}
        - name: run
          persistentVolumeClaim: {claimName: splitfl-provider}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: splitfl-provider
spec:
  # Jobs' pods mount it too, from any node. Add a storageClassName if the default class does not allow that.
  accessModes: [ReadWriteMany]
  resources:
    requests: {storage: 500Gi}
---
apiVersion: v1
kind: Service
metadata:
  name: splitfl-provider
spec:
  type: LoadBalancer
  selector: {app.kubernetes.io/name: splitfl, app.kubernetes.io/component: provider}
  ports: [{name: link, port: 7401}]
