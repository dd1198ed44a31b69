apiVersion: apps/v1
kind: Deployment
metadata:
  name: haproxy
spec:
  replicas: 2
  selector:
    matchLabels: { app: haproxy }
  template:
    metadata:
      labels: { app: haproxy }
    spec:
      enableServiceLinks: false
      automountServiceAccountToken: false
      # The pause below, and then haproxy.cfg's hard-stop-after.
      terminationGracePeriodSeconds: 360
      securityContext:
        runAsNonRoot: true
        runAsUser: 99
        seccompProfile: { type: RuntimeDefault }
      containers:
        - name: haproxy
          image: docker.io/library/haproxy:3.0-alpine
          env:
            - name: NAMESPACE
              valueFrom:
                fieldRef: { fieldPath: metadata.namespace }
            - { name: QLSTM_BIND, value: ":8000" }
            # HAProxy's resolver uses no search domains.
            - { name: QLSTM_REPLICAS, value: "qlstm-replicas.$(NAMESPACE).svc.cluster.local:8000" }
          ports:
            - { name: http, containerPort: 8000 }
          resources:
            requests: { cpu: 500m, memory: 256Mi }
            limits: { memory: 1Gi }
          # Passes through to a replica, so a new pod gets no client until it has found one.
          startupProbe:
            httpGet: { path: /healthz, port: http }
            periodSeconds: 2
            timeoutSeconds: 3
            failureThreshold: 600
          # This one does not: while the store is down no replica is ready, and clients should get a 503.
          readinessProbe:
            tcpSocket: { port: http }
            periodSeconds: 2
          livenessProbe:
            tcpSocket: { port: http }
          lifecycle:
            # Goes on listening until the service has stopped sending connections.
            preStop:
              exec: { command: [sleep, "10"] }
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: config, mountPath: /usr/local/etc/haproxy }
      volumes:
        - name: config
          configMap: { name: haproxy }
---
# What clients call.
apiVersion: v1
kind: Service
metadata:
  name: qlstm
spec:
  selector: { app: haproxy }
  ports:
    - { name: http, port: 8000 }
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: haproxy
spec:
  maxUnavailable: 1
  selector:
    matchLabels: { app: haproxy }
