apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: valkey
spec:
  serviceName: valkey
  replicas: 1
  selector:
    matchLabels: { app: valkey }
  template:
    metadata:
      labels: { app: valkey }
    spec:
      enableServiceLinks: false
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 999
        fsGroup: 999
        seccompProfile: { type: RuntimeDefault }
      containers:
        - name: valkey
          image: docker.io/valkey/valkey:9-alpine
          command: [valkey-server]
          # At maxmemory it refuses writes. The rest of the memory limit is for rewriting its log.
          args: [--dir, /data, --appendonly, "yes", --appendfsync, always, --save, "",
                 --maxmemory, 1gb, --maxmemory-policy, noeviction, --requirepass, $(REDISCLI_AUTH)]
          env:
            - name: REDISCLI_AUTH
              valueFrom:
                secretKeyRef: { name: qlstm, key: store-password }
          ports:
            - { name: valkey, containerPort: 6379 }
          resources:
            requests: { cpu: "1", memory: 2560Mi }
            limits: { memory: 2560Mi }
          readinessProbe:
            exec: { command: [sh, -c, valkey-cli ping | grep -q PONG] }
            periodSeconds: 2
            timeoutSeconds: 3
          livenessProbe:
            tcpSocket: { port: valkey }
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
          requests: { storage: 8Gi }
---
apiVersion: v1
kind: Service
metadata:
  name: valkey
spec:
  clusterIP: None
  selector: { app: valkey }
  ports:
    - { name: valkey, port: 6379 }
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: valkey
spec:
  podSelector:
    matchLabels: { app: valkey }
  ingress:
    - from:
        - podSelector:
            matchLabels: { app: qlstm }
      ports:
        - port: 6379
