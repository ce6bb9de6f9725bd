# Dagster's history. Losing it loses no artifact. Its password is the Secret marin-postgres, which you create.
apiVersion: apps/v1
kind: StatefulSet
metadata: {name: marin-postgres}
spec:
  serviceName: marin-postgres
  replicas: 1
  selector:
    matchLabels: {app.kubernetes.io/name: marin-postgres}
  template:
    metadata:
      labels: {app.kubernetes.io/name: marin-postgres}
    spec:
      automountServiceAccountToken: false
      securityContext:
        {runAsNonRoot: true, runAsUser: 999, runAsGroup: 999, fsGroup: 999, seccompProfile: {type: RuntimeDefault}}
      containers:
        - name: postgres
          image: postgres:17
          env:
            - {name: POSTGRES_USER, value: dagster}
            - {name: POSTGRES_DB, value: dagster}
            - {name: PGDATA, value: /var/lib/postgresql/data/cluster}
            - name: POSTGRES_PASSWORD
              valueFrom: {secretKeyRef: {name: marin-postgres, key: postgresql-password}}
          ports: [{containerPort: 5432}]
          readinessProbe: {tcpSocket: {port: 5432}, periodSeconds: 5}
          resources:
            requests: {cpu: 100m, memory: 256Mi}
          securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
          volumeMounts: [{name: data, mountPath: /var/lib/postgresql/data}]
  volumeClaimTemplates:
    - metadata: {name: data}
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 10Gi}
---
apiVersion: v1
kind: Service
metadata: {name: marin-postgres}
spec:
  type: ClusterIP
  selector: {app.kubernetes.io/name: marin-postgres}
  ports: [{port: 5432}]
