# Values for the Helm chart of prometheus-adapter: how long a pod's requests have lately waited.
rules:
  custom:
    - seriesQuery: boxcull_queue_seconds_total{namespace!="",pod!=""}
      resources:
        overrides:
          namespace: { resource: namespace }
          pod: { resource: pod }
      name:
        as: boxcull_mean_queue_seconds
      # A request waits in Triton's queue and then in its pipeline's. Adding the two by model
      # leaves out the stages, which have only the first.
      metricsQuery: >-
        sum by (<<.GroupBy>>) (
          sum by (<<.GroupBy>>, model) (rate(boxcull_queue_seconds_total{<<.LabelMatchers>>}[2m]))
          + sum by (<<.GroupBy>>, model) (rate(nv_inference_queue_duration_us{<<.LabelMatchers>>}[2m])) / 1e6
        ) / clamp_min(sum by (<<.GroupBy>>) (rate(boxcull_requests_total{<<.LabelMatchers>>}[2m])), 1)
