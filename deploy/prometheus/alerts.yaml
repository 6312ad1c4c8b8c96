# They expect Gardu's processes to be scraped under a job whose name starts with "gardu".
groups:
  - name: gardu
    rules:
      - alert: GarduProcessDown
        expr: up{job=~"gardu.*"} == 0
        for: 2m
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.instance }} does not answer. Read its log."}
      - alert: GarduDatabaseDown
        expr: max(gardu_database_up) == 0 or absent(gardu_database_up)
        for: 1m
        labels: {severity: critical}
        annotations: {summary: No API can read the database. Jobs go on but none starts.}
      - alert: GarduDatabaseIsCopy
        expr: max(gardu_database_is_copy) == 1
        for: 2m
        labels: {severity: critical}
        annotations: {summary: "The database is a copy. If it replaces the original, run 'gardu admin take-over'."}
      - alert: GarduRedisDown
        expr: min(gardu_redis_up) == 0
        for: 5m
        labels: {severity: warning}
        annotations: {summary: Redis is away. Jobs start late and rate limits are not shared.}
      - alert: GarduNoScheduler
        expr: max(gardu_scheduler_leader) == 0
        for: 1m
        labels: {severity: critical}
        annotations: {summary: No worker schedules. Start one.}
      - alert: GarduLoopFailing
        expr: time() - max by (loop) (gardu_loop_success_timestamp_seconds) > 900
        labels: {severity: warning}
        annotations: {summary: "The loop {{ $labels.loop }} has not ended well for 15 minutes."}
      - alert: GarduBackgroundFailures
        expr: sum by (work) (rate(gardu_background_failures_total[5m])) > 0
        for: 15m
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.work }} keeps failing. Read the log."}
      - alert: GarduMeteringLate
        expr: max(gardu_metering_lag_seconds) > 60
        for: 1m
        labels: {severity: critical}
        annotations: {summary: Metering is behind. Jobs can outrun their holds at your cost.}
      - alert: GarduApiErrors
        expr: >
          sum(rate(gardu_http_requests_total{status=~"5.."}[5m]))
          / sum(rate(gardu_http_requests_total[5m])) > 0.02
        for: 5m
        labels: {severity: critical}
        annotations: {summary: More than 2% of requests fail.}
      - alert: GarduApiSlow
        expr: >
          histogram_quantile(0.95, sum by (le)
          (rate(gardu_http_request_seconds_bucket{route=~"/v1/(jobs|wallet)"}[5m]))) > 1
        for: 10m
        labels: {severity: warning}
        annotations: {summary: Submits and lists take over a second. Look at the database.}
      - alert: GarduNodesLost
        expr: max(gardu_nodes{state="lost"}) > 0
        for: 5m
        labels: {severity: warning}
        annotations: {summary: Nodes are lost. See 'gardu admin nodes'.}
      - alert: GarduNodesFaulty
        expr: max(gardu_nodes_faulty) > 0
        labels: {severity: warning}
        annotations: {summary: Nodes are cordoned for their hardware. See 'gardu admin nodes'.}
      - alert: GarduPlatformFaults
        expr: sum(increase(gardu_attempts_ended_total{blame="platform"}[30m])) > 5
        labels: {severity: warning}
        annotations: {summary: The platform keeps breaking jobs and refunding them.}
      - alert: GarduRefundsWaiting
        expr: max(gardu_refunds_pending) > 0
        for: 4h
        labels: {severity: info}
        annotations: {summary: Refunds wait for an admin. See 'gardu admin refund ls'.}
