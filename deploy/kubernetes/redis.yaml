# One Redis that keeps usage on a volume. To use your own, leave this file out and change
# SPILLGATE_STORE in spillgate.yaml.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: spillgate-redis
spec:
  serviceName: spillgate-redis
  replicas: 1
  selector:
    matchLabels: { app.kubernetes.io/name: spillgate-redis }
  template:
    metadata:
      labels: { app.kubernetes.io/name: spillgate-redis }
    spec:
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 999
        runAsGroup: 999
        fsGroup: 999
        seccompProfile: { type: RuntimeDefault }
      containers:
        - name: redis
          image: redis:7.2
          command: [redis-server]
          args: [
            --bind, 0.0.0.0,
            --port, "6379",
            --requirepass, $(REDIS_PASSWORD),
            --dir, /data,
            --appendonly, "yes",
            --maxmemory, 512mb,
            # An eviction would hand a client a new quota.
            --maxmemory-policy, noeviction
          ]
          env:
            - name: REDIS_PASSWORD
              valueFrom:
                secretKeyRef: { name: spillgate, key: redis-password }
          ports:
            - { name: redis, containerPort: 6379 }
          readinessProbe:
            tcpSocket: { port: redis }
            periodSeconds: 2
          resources:
            requests: { cpu: 250m, memory: 256Mi }
            # Rewriting its log can double what Redis uses.
            limits: { memory: 1280Mi }
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: data, mountPath: /data }
  volumeClaimTemplates:
    - metadata:
        name: data
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: { storage: 4Gi }
---
apiVersion: v1
kind: Service
metadata:
  name: spillgate-redis
spec:
  selector: { app.kubernetes.io/name: spillgate-redis }
  ports:
    - { name: redis, port: 6379, targetPort: redis }
