apiVersion: apps/v1
kind: Deployment
metadata:
  name: qlstm
spec:
  replicas: 2
  selector:
    matchLabels: { app: qlstm }
  strategy:
    # An update needs no spare GPU.
    rollingUpdate: { maxSurge: 0, maxUnavailable: 1 }
  template:
    metadata:
      labels: { app: qlstm }
    spec:
      # Or the service `qlstm` would set QLSTM_PORT to a URL.
      enableServiceLinks: false
      automountServiceAccountToken: false
      # The drain delay, 300 seconds for calls, 30 for accepted work, and 10 to save.
      terminationGracePeriodSeconds: 360
      securityContext:
        runAsNonRoot: true
        fsGroup: 10001
        seccompProfile: { type: RuntimeDefault }
      tolerations:
        - { key: nvidia.com/gpu, operator: Exists, effect: NoSchedule }
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: { app: qlstm }
      containers:
        - name: qlstm
          image: qlstm
          env:
            - { name: QLSTM_DEVICE, value: gpu }
            # By default they would follow the node's cores, since the pod has no CPU limit.
            - { name: QLSTM_WORKERS, value: "2" }
            - { name: QLSTM_DEMO, value: "1" }
            - { name: QLSTM_DRAIN_DELAY, value: "10" }
            # 512 MiB for each model version. The memory below has room for four versions.
            - { name: QLSTM_MAX_PARKED_BYTES, value: "536870912" }
            - name: QLSTM_API_KEY
              valueFrom:
                secretKeyRef: { name: qlstm, key: api-key }
            - name: STORE_PASSWORD
              valueFrom:
                secretKeyRef: { name: qlstm, key: store-password }
            - { name: QLSTM_STATE, value: "redis://:$(STORE_PASSWORD)@valkey" }
          ports:
            - { name: http, containerPort: 8000 }
          resources:
            requests: { cpu: "3", memory: 8Gi, nvidia.com/gpu: 1 }
            limits: { memory: 8Gi, nvidia.com/gpu: 1 }
          # The port opens once the models' first kernels are built.
          startupProbe:
            httpGet: { path: /healthz, port: http }
            periodSeconds: 2
            failureThreshold: 300
          readinessProbe:
            httpGet: { path: /readyz, port: http }
            periodSeconds: 2
            timeoutSeconds: 3
          # Not /readyz, which fails while the store does: a restart would mend nothing, and lose unsaved steps.
          livenessProbe:
            httpGet: { path: /healthz, port: http }
            timeoutSeconds: 5
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: models, mountPath: /models }
            - { name: cache, mountPath: /cache }
            - { name: tmp, mountPath: /tmp }
      volumes:
        - { name: models, emptyDir: {} }
        - { name: cache, emptyDir: {} }
        - { name: tmp, emptyDir: {} }
---
# Gives HAProxy and Prometheus the address of each replica. HAProxy checks readiness itself, sooner than DNS could tell.
apiVersion: v1
kind: Service
metadata:
  name: qlstm-replicas
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: { app: qlstm }
  ports:
    - { name: http, port: 8000 }
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: qlstm
spec:
  maxUnavailable: 1
  # Or no node could be drained while the store is down, when no replica is ready.
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: { app: qlstm }
