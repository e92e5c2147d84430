groups:
  - name: disagg
    rules:
      - alert: DisaggDown
        expr: up{job="disagg"} == 0
        for: 1m
        annotations:
          summary: "{{ $labels.instance }} does not answer, or refuses the key."

      - alert: DisaggInstanceNotReady
        expr: disagg_ready == 0
        for: 10m
        annotations:
          summary: "{{ $labels.name }} does not serve. `disagg status` says why."

      - alert: DisaggSlowGaps
        expr: |
          sum by (instance, model_name) (rate(disagg_inter_token_latency_seconds_bucket{le="0.04"}[2m]))
            / sum by (instance, model_name) (rate(disagg_inter_token_latency_seconds_count[2m])) < 0.99
        for: 2m
        annotations:
          summary: "Only {{ $value | humanizePercentage }} of inter-token latencies are within 40 ms."

      - alert: DisaggLongQueue
        expr: |
          histogram_quantile(0.9, sum by (instance, model_name, le) (rate(disagg_request_queue_time_seconds_bucket[2m]))) > 2.5
        for: 2m
        annotations:
          summary: "A tenth of the requests wait over {{ $value | humanizeDuration }} for prefill."

      # A stream that breaks off has already sent its 200, so it shows only as a finish reason.
      - alert: DisaggFailedRequests
        expr: |
          sum by (instance, model_name) (rate(disagg_http_requests_total{status=~"5..|429"}[2m])) > 0
            or sum by (instance, model_name) (rate(disagg_request_success_total{finished_reason="error"}[2m])) > 0
        annotations:
          summary: "Requests to {{ $labels.instance }} fail, or are refused for load."
