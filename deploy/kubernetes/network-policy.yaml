# Only Dagster's own pods reach the code location and Postgres, and only workers reach workers.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: marin-dagster}
spec:
  podSelector:
    matchExpressions: [{key: app.kubernetes.io/name, operator: In, values: [marin-code, marin-postgres]}]
  policyTypes: [Ingress]
  ingress:
    - from: [{podSelector: {matchLabels: {marin/role: dagster}}}]
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: marin-workers}
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/managed-by: marin-assets}
  policyTypes: [Ingress]
  ingress:
    - from: [{podSelector: {matchLabels: {app.kubernetes.io/managed-by: marin-assets}}}]
