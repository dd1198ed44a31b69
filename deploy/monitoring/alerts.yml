groups:
  - name: qlstm
    rules:
      - alert: QlstmDown
        expr: up{job="qlstm"} == 0 or absent(up{job="qlstm"})
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: A server does not answer. Read the end of its log.

      - alert: QlstmRestarting
        expr: changes(process_start_time_seconds{job="qlstm"}[30m]) >= 3
        labels: { severity: critical }
        annotations:
          summary: A server keeps restarting. Look for a device fault in its log, or for too little memory.

      - alert: QlstmWorkersDying
        expr: increase(qlstm_worker_deaths_total[30m]) >= 3
        labels: { severity: warning }
        annotations:
          summary: Workers keep dying, and their clients must reconnect. Look for worker_died in the log, or for too little memory.

      - alert: QlstmStoreFailing
        expr: qlstm_store_failing > 0 or increase(qlstm_store_errors_total[2m]) > 0
        for: 3m
        labels: { severity: critical }
        annotations:
          summary: The state store fails or hangs, so the server is not ready and requests get 503. Check its disk and its network.

      - alert: QlstmCheckpointsLate
        expr: qlstm_checkpoint_age_seconds > 30
        for: 2m
        labels: { severity: warning }
        annotations:
          summary: A stream's steps are not being saved. The store is slow, or a client acknowledges no outputs.

      - alert: QlstmServerErrors
        expr: increase(qlstm_errors_total{code=~"internal_error|device_error"}[10m]) > 0
        labels: { severity: warning }
        annotations:
          summary: Requests failed in the server or on its device. The log has the cause.

      - alert: QlstmOverloaded
        expr: rate(qlstm_errors_total{code=~"queue_full|too_many_connections|at_capacity"}[2m]) > 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: Requests are refused for load. Add a replica, or raise the limit that the error names.

      - alert: QlstmQueueSlow
        expr: histogram_quantile(0.99, sum by (instance, le) (rate(qlstm_queue_wait_seconds_bucket[5m]))) > 0.1
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: Requests wait over 100 ms for the device. Add a replica.

      - alert: QlstmModelBroken
        expr: qlstm_models_broken > 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: A bundle in the folder does not load, so a server that starts now is not ready. GET /v1/models gives the reason.
