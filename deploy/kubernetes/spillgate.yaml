# Three replicas that share one limit through the Redis of redis.yaml. They need a Secret, and an
# image that the cluster can pull: see docs/install.md.
apiVersion: v1
kind: ConfigMap
metadata:
  name: spillgate
data:
  spillgate.toml: |
    [[rule]]
    name = "default"
    limit = "100/min"
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: spillgate
spec:
  replicas: 3
  strategy:
    rollingUpdate: { maxUnavailable: 0, maxSurge: 1 }
  selector:
    matchLabels: { app.kubernetes.io/name: spillgate }
  template:
    metadata:
      labels: { app.kubernetes.io/name: spillgate }
    spec:
      automountServiceAccountToken: false
      # Or the Services' addresses would arrive as SPILLGATE_* variables.
      enableServiceLinks: false
      # Longer than --drain-delay and --drain-timeout together, with time to give leases back.
      terminationGracePeriodSeconds: 40
      securityContext:
        runAsNonRoot: true
        seccompProfile: { type: RuntimeDefault }
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: { app.kubernetes.io/name: spillgate }
      containers:
        - name: spillgate
          image: spillgate:0.1.0
          args:
            - serve
            - --config=/etc/spillgate/spillgate.toml
            - --listen=0.0.0.0:8080
            # A pod goes on getting connections for a moment after SIGTERM.
            - --drain-delay=5s
            - --drain-timeout=25s
          env:
            - name: SPILLGATE_TOKEN
              valueFrom:
                secretKeyRef: { name: spillgate, key: token }
            - name: SPILLGATE_STORE_SECRET
              valueFrom:
                secretKeyRef: { name: spillgate, key: store-secret }
            - name: REDIS_PASSWORD
              valueFrom:
                secretKeyRef: { name: spillgate, key: redis-password }
            - name: SPILLGATE_STORE
              value: redis://:$(REDIS_PASSWORD)@spillgate-redis:6379
          ports:
            - { name: api, containerPort: 8080 }
          # Neither fails when Redis goes away later: the replicas then limit by themselves.
          readinessProbe:
            httpGet: { path: /readyz, port: api }
            periodSeconds: 2
          livenessProbe:
            httpGet: { path: /healthz, port: api }
            timeoutSeconds: 5
          resources:
            requests: { cpu: 250m, memory: 128Mi }
            # Room for --max-memory, which fills while Redis is away, and for connections.
            limits: { memory: 768Mi }
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          volumeMounts:
            # No subPath, so that a change to the ConfigMap arrives and is reloaded.
            - { name: policy, mountPath: /etc/spillgate, readOnly: true }
      volumes:
        - name: policy
          configMap: { name: spillgate }
---
apiVersion: v1
kind: Service
metadata:
  name: spillgate
spec:
  selector: { app.kubernetes.io/name: spillgate }
  ports:
    - { name: api, port: 8080, targetPort: api }
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: spillgate
spec:
  maxUnavailable: 1
  selector:
    matchLabels: { app.kubernetes.io/name: spillgate }
