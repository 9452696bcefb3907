# Where the other nodes find the first, before it is ready.
apiVersion: v1
kind: Service
metadata:
  name: backbone-first
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {app.kubernetes.io/name: splitfl, app.kubernetes.io/component: backbone}
---
# The ranks' traffic is neither authenticated nor encrypted. Others may reach the backbone's own port alone.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: splitfl-ranks
spec:
  podSelector:
    matchLabels: {splitfl/group: backbone}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {splitfl/group: backbone}
    - ports: [{port: 7401}]
