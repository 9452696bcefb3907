apiVersion: v1
kind: Namespace
metadata:
  name: splitfl
  labels:
    pod-security.kubernetes.io/enforce: restricted
