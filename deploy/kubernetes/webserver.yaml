# The UI has no login, and whoever reaches it can run code here. It listens on its pod's loopback alone, and has no
# Service. Reach it with: kubectl -n marin port-forward deployment/marin-webserver 3000
apiVersion: apps/v1
kind: Deployment
metadata: {name: marin-webserver}
spec:
  replicas: 1
  selector:
    matchLabels: {app.kubernetes.io/name: marin-webserver}
  template:
    metadata:
      labels: {app.kubernetes.io/name: marin-webserver, marin/role: dagster}
    spec:
      serviceAccountName: marin-webserver
      enableServiceLinks: false
      securityContext: {runAsNonRoot: true, seccompProfile: {type: RuntimeDefault}}
      containers:
        - name: webserver
          image: marin-assets:cpu
          command: [dagster-webserver, --host, 127.0.0.1, --port, "3000", --workspace, /etc/marin/workspace.yaml]
          env:
            - name: DAGSTER_PG_PASSWORD
              valueFrom: {secretKeyRef: {name: marin-postgres, key: postgresql-password}}
          envFrom:
            - configMapRef: {name: marin-settings}
          readinessProbe:
            exec:
              command: [python, -c, "import socket; socket.create_connection(('127.0.0.1', 3000))"]
            timeoutSeconds: 5
          resources:
            requests: {cpu: 100m, memory: 512Mi}
          securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
          volumeMounts: [{name: files, mountPath: /etc/marin, readOnly: true}]
      volumes: [{name: files, configMap: {name: marin-files}}]
