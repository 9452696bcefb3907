# Only the service may open a connection to a job's pod.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: splitfl-jobs
spec:
  podSelector:
    matchExpressions: [{key: splitfl/task, operator: Exists}]
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {app.kubernetes.io/name: splitfl, app.kubernetes.io/component: provider}
