# Replicas for calls and uploads. Those keep nothing in a store, so the replicas share none.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: qlstm
spec:
  selector:
    matchLabels: { app: qlstm }
  strategy:
    # An old pod stops only once a new one is ready, which takes a spare GPU.
    rollingUpdate: { maxSurge: 1, maxUnavailable: 0 }
  template:
    metadata:
      labels: { app: qlstm }
      annotations: { prometheus.io/scrape: "true", prometheus.io/port: "8000" }
    spec:
      # Or the service `qlstm` would set QLSTM_PORT to a URL.
      enableServiceLinks: false
      automountServiceAccountToken: false
      # The drain delay, 300 seconds for calls, 30 for accepted work, and 10 to save.
      terminationGracePeriodSeconds: 360
      securityContext:
        runAsNonRoot: true
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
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
            # 256 MiB, 64 MiB, and 128 MiB for each model version. The memory below has room for four versions.
            - { name: QLSTM_MAX_QUEUE_BYTES, value: "268435456" }
            - { name: QLSTM_MAX_ANSWER_BYTES, value: "67108864" }
            - { name: QLSTM_MAX_PARKED_BYTES, value: "134217728" }
            - name: QLSTM_API_KEY
              valueFrom:
                secretKeyRef: { name: qlstm, key: api-key }
            # NVIDIA's driver keeps compiled kernels here, and drops the oldest past this size: 4 GiB, its largest.
            - { name: CUDA_CACHE_PATH, value: /cache/nvidia }
            - { name: CUDA_CACHE_MAXSIZE, value: "4294967296" }
          ports:
            - { name: http, containerPort: 8000 }
          resources:
            requests: { cpu: "3", memory: 6Gi, nvidia.com/gpu: 1 }
            limits: { memory: 6Gi, nvidia.com/gpu: 1 }
          # The port opens once the models' first kernels are built.
          startupProbe:
            httpGet: { path: /healthz, port: http }
            periodSeconds: 2
            failureThreshold: 300
          readinessProbe:
            httpGet: { path: /readyz, port: http }
            periodSeconds: 2
            timeoutSeconds: 3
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
            - { name: state, mountPath: /state }
            - { name: tmp, mountPath: /tmp }
      volumes:
        - name: models
          persistentVolumeClaim: { claimName: qlstm-models }
        - name: cache
          persistentVolumeClaim: { claimName: qlstm-cache }
        - { name: state, emptyDir: {} }
        - { name: tmp, emptyDir: {} }
---
apiVersion: v1
kind: Service
metadata:
  name: qlstm
spec:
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
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: { app: qlstm }
