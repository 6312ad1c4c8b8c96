# A namespace for the pods of a `kubernetes` pool, and an account that may do nothing else.
apiVersion: v1
kind: Namespace
metadata:
  name: gardu
---
apiVersion: v1
kind: ServiceAccount
metadata: {name: gardu-worker, namespace: gardu}
---
# Its `token` and `ca.crt` are the pool's.
apiVersion: v1
kind: Secret
type: kubernetes.io/service-account-token
metadata:
  name: gardu-worker
  namespace: gardu
  annotations: {kubernetes.io/service-account.name: gardu-worker}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: gardu-worker, namespace: gardu}
rules:
  - {apiGroups: [""], resources: [pods], verbs: [create, list, delete]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: gardu-worker, namespace: gardu}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: gardu-worker}
subjects:
  - {kind: ServiceAccount, name: gardu-worker, namespace: gardu}
