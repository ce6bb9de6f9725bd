apiVersion: apps/v1
kind: Deployment
metadata: {name: marin-daemon}
spec:
  replicas: 1
  strategy: {type: Recreate} # Two daemons would each launch every scheduled run.
  selector:
    matchLabels: {app.kubernetes.io/name: marin-daemon}
  template:
    metadata:
      labels: {app.kubernetes.io/name: marin-daemon, marin/role: dagster}
    spec:
      serviceAccountName: marin-daemon
      enableServiceLinks: false
      securityContext: {runAsNonRoot: true, seccompProfile: {type: RuntimeDefault}}
      containers:
        - name: daemon
          image: marin-assets:cpu
          command: [dagster-daemon, run, --workspace, /etc/marin/workspace.yaml]
          env:
            - name: DAGSTER_PG_PASSWORD
              valueFrom: {secretKeyRef: {name: marin-postgres, key: postgresql-password}}
          envFrom:
            - configMapRef: {name: marin-settings}
          resources:
            requests: {cpu: 100m, memory: 512Mi}
          securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
          volumeMounts: [{name: files, mountPath: /etc/marin, readOnly: true}]
      volumes: [{name: files, configMap: {name: marin-files}}]
