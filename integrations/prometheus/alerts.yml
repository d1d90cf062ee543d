# Alerts on a dynamiccl job. Test them with `promtool test rules alerts_test.yml`.
groups:
  - name: dynamiccl
    rules:
      - record: dynamiccl:rank_wait:ratio_rate5m
        expr: |
          rate(dynamiccl_rank_wait_seconds_total[5m])
            / ignoring (rank, host) group_left () (rate(dynamiccl_round_seconds_total[5m]) > 0)

      # Under half of the second-fastest host link. A textfile outlives its job, hence the last line.
      - alert: DynamicclSlowLink
        expr: |
          dynamiccl_link_bandwidth_bytes_per_second
            < ignoring (kind, link) group_left 0.5 * min without (kind, link) (
              topk without (kind, link) (2, dynamiccl_link_bandwidth_bytes_per_second{kind="host"})
            )
          and ignoring (kind, link) rate(dynamiccl_round_seconds_total[5m]) > 0
        for: 2m
        labels:
          severity: warning
        annotations:
          summary: "Slow link ({{ $labels.kind }}): {{ $labels.link }} carries {{ $value | humanize }}B/s"

      # Over a tenth of the time, and over four times the mean wait for the other ranks.
      - alert: DynamicclStraggler
        expr: |
          dynamiccl:rank_wait:ratio_rate5m > 0.1
          and dynamiccl:rank_wait:ratio_rate5m > ignoring (rank, host) group_left () (
            4 * sum without (rank, host) (dynamiccl:rank_wait:ratio_rate5m)
              / (count without (rank, host) (dynamiccl:rank_wait:ratio_rate5m) + 3)
          )
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "Rank {{ $labels.rank }} on {{ $labels.host }} holds up the others {{ $value | humanizePercentage }} of the time"

      # The wait outlasts the window, so the burst of switches at a job's start does not count.
      - alert: DynamicclFlapping
        expr: increase(dynamiccl_switches_total[5m]) > 10
        for: 10m
        labels:
          severity: info
        annotations:
          summary: "The best arm for {{ $labels.collective }} of {{ $labels.size }} bytes keeps changing"
