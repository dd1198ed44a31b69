# It needs the metric in the custom metrics API, as the larger of a pod's two series. For prometheus-adapter:
#   - seriesQuery: qlstm_capacity_used{namespace!="",pod!=""}
#     resources: { template: <<.Resource>> }
#     metricsQuery: max by (<<.GroupBy>>) (avg_over_time(<<.Series>>{<<.LabelMatchers>>}[1m]))
# The metric follows how late calls are, so it rises steeply near the limit. With QLSTM_MAX_STREAMS it rises evenly.
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: qlstm
spec:
  scaleTargetRef: { apiVersion: apps/v1, kind: Deployment, name: qlstm }
  minReplicas: 2
  maxReplicas: 8
  metrics:
    - type: Pods
      pods:
        metric: { name: qlstm_capacity_used }
        target: { type: AverageValue, averageValue: 500m }
  behavior:
    # Calls stay on their replica, so the effect of removing one takes minutes to show.
    scaleDown:
      stabilizationWindowSeconds: 600
      policies:
        - { type: Pods, value: 1, periodSeconds: 600 }
