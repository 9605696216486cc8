# The metric is defined in ../prometheus-adapter.yaml.
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: boxcull
spec:
  scaleTargetRef: { apiVersion: apps/v1, kind: Deployment, name: boxcull }
  minReplicas: 2
  maxReplicas: 8
  metrics:
    - type: Pods
      pods:
        metric:
          name: boxcull_mean_queue_seconds
        target:
          type: AverageValue
          averageValue: 20m # 20 ms
  behavior:
    # Past saturation, the wait grows far faster than the load: it tells when, not by how much.
    scaleUp:
      policies:
        - { type: Pods, value: 2, periodSeconds: 120 }
    scaleDown:
      stabilizationWindowSeconds: 600
      policies:
        - { type: Pods, value: 1, periodSeconds: 300 }
