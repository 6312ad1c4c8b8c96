# A namespace for the pods of a `kubernetes` pool, and an account that may otherwise only look at nodes.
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
  - {apiGroups: [""], resources: [pods], verbs: [create, list, patch, delete]}
  - {apiGroups: [networking.k8s.io], resources: [networkpolicies], verbs: [create, list, patch, delete]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: gardu-worker, namespace: gardu}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: gardu-worker}
subjects:
  - {kind: ServiceAccount, name: gardu-worker, namespace: gardu}
---
# For the machines' sizes and addresses, and to tell a lost machine from a silent pod.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: gardu-worker}
rules:
  - {apiGroups: [""], resources: [nodes], verbs: [get, list]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: gardu-worker}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: gardu-worker}
subjects:
  - {kind: ServiceAccount, name: gardu-worker, namespace: gardu}
---
# A job's pod is cut off until the network has applied its attempt's own policy.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: gardu-jobs, namespace: gardu}
spec:
  podSelector:
    matchExpressions: [{key: gardu/org, operator: Exists}]
  policyTypes: [Ingress, Egress]
