apiVersion: v1
kind: ServiceAccount
metadata:
  name: splitfl-provider
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: splitfl-provider
rules:
  - {apiGroups: [batch], resources: [jobs], verbs: [create, list, delete]}
  - {apiGroups: [""], resources: [pods], verbs: [list, delete]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: splitfl-provider
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: splitfl-provider}
subjects:
  - {kind: ServiceAccount, name: splitfl-provider}
