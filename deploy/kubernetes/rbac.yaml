# The daemon launches runs, checks their health, and reports why one did not start.
apiVersion: v1
kind: ServiceAccount
metadata: {name: marin-daemon}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: marin-daemon}
rules:
  - {apiGroups: [batch], resources: [jobs], verbs: [create, delete, list]}
  - {apiGroups: [batch], resources: [jobs/status], verbs: [get]}
  - {apiGroups: [""], resources: [pods], verbs: [delete, list]}
  - {apiGroups: [""], resources: [pods/log], verbs: [get]}
  - {apiGroups: [""], resources: [events], verbs: [list]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: marin-daemon}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: marin-daemon}
subjects: [{kind: ServiceAccount, name: marin-daemon, namespace: marin}]
---
# The webserver terminates runs.
apiVersion: v1
kind: ServiceAccount
metadata: {name: marin-webserver}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: marin-webserver}
rules:
  - {apiGroups: [batch], resources: [jobs], verbs: [delete]}
  - {apiGroups: [""], resources: [pods], verbs: [delete, list]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: marin-webserver}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: marin-webserver}
subjects: [{kind: ServiceAccount, name: marin-webserver, namespace: marin}]
---
# The code location's sweeper deletes the Jobs and Secrets of lost coordinators.
apiVersion: v1
kind: ServiceAccount
metadata: {name: marin-code}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: marin-code}
rules:
  - {apiGroups: [batch], resources: [jobs], verbs: [delete, list]}
  - {apiGroups: [""], resources: [secrets], verbs: [delete]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: marin-code}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: marin-code}
subjects: [{kind: ServiceAccount, name: marin-code, namespace: marin}]
---
# A run makes its steps' Jobs and Secrets. It cannot read a Secret. People who use `run --cluster` need this role too.
apiVersion: v1
kind: ServiceAccount
metadata: {name: marin-coordinator}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: marin-coordinator}
rules:
  - {apiGroups: [batch], resources: [jobs], verbs: [create, delete, get, list]}
  - {apiGroups: [""], resources: [pods], verbs: [list]}
  - {apiGroups: [""], resources: [secrets], verbs: [create, delete]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: marin-coordinator}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: marin-coordinator}
subjects: [{kind: ServiceAccount, name: marin-coordinator, namespace: marin}]
---
# Workers may do nothing in Kubernetes. Bind this account to a cloud identity that can use the bucket.
apiVersion: v1
kind: ServiceAccount
metadata: {name: marin-worker}
automountServiceAccountToken: false
