# Prometheus rules, for a scrape job called jaxinfer. The thresholds are starting points.
groups:
  - name: jaxinfer
    rules:
      - alert: JaxinferDown
        expr: up{job="jaxinfer"} == 0
        for: 10m # /metrics waits for the start
      - alert: JaxinferFailing
        expr: sum by (instance) (rate(jaxinfer_requests_total{status=~"5..", route!="/health"}[5m])) > 0
        for: 5m
      - alert: JaxinferOverloaded
        expr: sum by (instance) (rate(jaxinfer_requests_total{status=~"429|529"}[5m])) > 0
        for: 5m
      - alert: JaxinferQueueing
        expr: min_over_time(jaxinfer_sequences_waiting[10m]) > 0
      - alert: JaxinferSlowToBegin
        expr: histogram_quantile(0.95, rate(jaxinfer_time_to_first_token_seconds_bucket[10m])) > 10
        for: 10m
      - alert: JaxinferPreempting
        expr: rate(jaxinfer_preemptions_total[10m]) > 0
        for: 15m
      - alert: JaxinferDiskCacheFailing
        expr: increase(jaxinfer_disk_errors_total[15m]) > 0
