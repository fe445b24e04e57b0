# Alert rules for Prometheus. The thresholds are starting points: change them to suit your agents.
groups:
  - name: tracelake
    rules:
      - alert: TracelakeIncidentOpen
        expr: tracelake_incidents{status="open"} > 0
        labels: {severity: critical}
        annotations: {summary: An episode crossed its boundary. Run `tracelake incident list`.}
      - alert: TracelakeRecordsLost
        expr: tracelake_lost_records > 0
        labels: {severity: critical}
        annotations: {summary: The log dropped records before the lake had read them. Run `tracelake status`.}
      - alert: TracelakeDown
        expr: up{job="tracelake"} == 0 or tracelake_materializer_up == 0
        for: 5m
        labels: {severity: critical}
        annotations: {summary: "The server does not answer, or its tables do not follow the log."}
      - alert: TracelakeLagging
        expr: tracelake_unread_records + tracelake_underived_events > 50000
        for: 10m
        labels: {severity: warning}
        annotations: {summary: The tables are far behind the log.}
      - alert: TracelakeDeadLetters
        expr: tracelake_dead_letters > 0
        labels: {severity: warning}
        annotations: {summary: Some records could not be read. Run `tracelake status`.}
      - alert: TracelakeRunStalled
        expr: time() - tracelake_run_updated_timestamp_seconds > 3600 and tracelake_run_running == 1
        for: 5m
        labels: {severity: warning}
        annotations: {summary: A run has made no update for an hour.}
      - alert: TracelakeRunLost
        expr: tracelake_run_lost == 1 and time() - tracelake_run_updated_timestamp_seconds < 86400
        for: 5m
        labels: {severity: warning}
        annotations: {summary: The process of a run has died. `tracelake status` says how to resume it.}
      - alert: TracelakeCallsDenied
        expr: |
          sum without (decision) (delta(tracelake_tool_calls{decision="deny"}[15m])) >= 5
          > 0.1 * sum without (decision) (delta(tracelake_tool_calls[15m]))
        labels: {severity: warning}
        annotations: {summary: The gate denied more than a tenth of the calls in 15 minutes.}
      - alert: TracelakeEpisodesFailing
        expr: |
          sum without (status) (delta(tracelake_episodes{status=~"failed|abandoned"}[15m])) >= 5
          > 0.2 * sum without (status) (delta(tracelake_episodes[15m]))
        labels: {severity: warning}
        annotations: {summary: More than a fifth of the episodes failed or were abandoned in 15 minutes.}
      - alert: TracelakeCostHigh
        expr: sum without (model) (delta(tracelake_cost_dollars[1h])) > 10
        labels: {severity: warning}
        annotations: {summary: The turns that arrived in the last hour cost more than 10 dollars.}
