apiVersion: apps/v1
kind: Deployment
metadata: {name: marin-code}
spec:
  replicas: 1
  selector:
    matchLabels: {app.kubernetes.io/name: marin-code}
  template:
    metadata:
      labels: {app.kubernetes.io/name: marin-code, marin/role: dagster}
    spec:
      serviceAccountName: marin-code
      enableServiceLinks: false
      securityContext: {runAsNonRoot: true, seccompProfile: {type: RuntimeDefault}}
      containers:
        - name: code
          image: marin-assets:cpu
          command: [dagster, api, grpc, --host, 0.0.0.0, --port, "4000", --module-name, marin_assets.definitions]
          env:
            - {name: DAGSTER_CURRENT_IMAGE, value: "marin-assets:cpu"}
            - name: DAGSTER_PG_PASSWORD
              valueFrom: {secretKeyRef: {name: marin-postgres, key: postgresql-password}}
          envFrom:
            - configMapRef: {name: marin-settings}
            - secretRef: {name: marin-env, optional: true}
          ports: [{containerPort: 4000}]
          readinessProbe: {tcpSocket: {port: 4000}, periodSeconds: 5}
          resources:
            requests: {cpu: 100m, memory: 512Mi}
          securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
          volumeMounts: [{name: files, mountPath: /etc/marin, readOnly: true}]
      volumes: [{name: files, configMap: {name: marin-files}}]
---
apiVersion: v1
kind: Service
metadata: {name: marin-code}
spec:
  type: ClusterIP
  selector: {app.kubernetes.io/name: marin-code}
  ports: [{port: 4000}]
