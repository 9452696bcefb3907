# Only the owner's own processes may open a connection to one another.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: splitfl
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: splitfl}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {app.kubernetes.io/name: splitfl}
