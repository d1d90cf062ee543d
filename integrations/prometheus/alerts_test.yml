# Cases for `promtool test rules`: each alert fires on its fault, and stays quiet on what resembles it.
rule_files:
  - alerts.yml

tests:
  - name: a slow host link fires while the job runs, and noisy links do not
    interval: 1m
    input_series:
      - { series: 'dynamiccl_link_bandwidth_bytes_per_second{group="world",kind="host",link="a"}', values: 1200000000x30 }
      - { series: 'dynamiccl_link_bandwidth_bytes_per_second{group="world",kind="host",link="b"}', values: 500000000x30 }
      - { series: 'dynamiccl_link_bandwidth_bytes_per_second{group="world",kind="host",link="c"}', values: 380000000x30 }
      - { series: 'dynamiccl_link_bandwidth_bytes_per_second{group="world",kind="host",link="d"}', values: 30000000x30 }
      - { series: 'dynamiccl_round_seconds_total{group="world"}', values: 0+60x15 900x14 }
    alert_rule_test:
      - eval_time: 10m
        alertname: DynamicclSlowLink
        exp_alerts:
          - exp_labels: { severity: warning, group: world, kind: host, link: d }
            exp_annotations: { summary: "Slow link (host): d carries 30MB/s" }
      - { eval_time: 25m, alertname: DynamicclSlowLink, exp_alerts: [] }

  - name: a slow uplink fires
    interval: 1m
    input_series:
      - { series: 'dynamiccl_link_bandwidth_bytes_per_second{group="world",kind="host",link="a"}', values: 500000000x10 }
      - { series: 'dynamiccl_link_bandwidth_bytes_per_second{group="world",kind="host",link="b"}', values: 500000000x10 }
      - { series: 'dynamiccl_link_bandwidth_bytes_per_second{group="world",kind="uplink",link="rack 2"}', values: 30000000x10 }
      - { series: 'dynamiccl_round_seconds_total{group="world"}', values: 0+60x10 }
    alert_rule_test:
      - eval_time: 10m
        alertname: DynamicclSlowLink
        exp_alerts:
          - exp_labels: { severity: warning, group: world, kind: uplink, link: rack 2 }
            exp_annotations: { summary: "Slow link (uplink): rack 2 carries 30MB/s" }

  - name: one late rank fires, and ranks that take turns at being last do not
    interval: 1m
    input_series:
      - { series: 'dynamiccl_round_seconds_total{group="world"}', values: 0+60x15 }
      - { series: 'dynamiccl_rank_wait_seconds_total{group="world",rank="0",host="a"}', values: 0+1x15 }
      - { series: 'dynamiccl_rank_wait_seconds_total{group="world",rank="1",host="b"}', values: 0+2x15 }
      - { series: 'dynamiccl_rank_wait_seconds_total{group="world",rank="2",host="c"}', values: 0+18x15 }
      - { series: 'dynamiccl_round_seconds_total{group="0,1"}', values: 0+60x15 }
      - { series: 'dynamiccl_rank_wait_seconds_total{group="0,1",rank="0",host="a"}', values: 0+9x15 }
      - { series: 'dynamiccl_rank_wait_seconds_total{group="0,1",rank="1",host="b"}', values: 0+15x15 }
    alert_rule_test:
      - eval_time: 15m
        alertname: DynamicclStraggler
        exp_alerts:
          - exp_labels: { severity: warning, group: world, rank: "2", host: c }
            exp_annotations: { summary: "Rank 2 on c holds up the others 30% of the time" }

  - name: steady switching fires, and a burst at the start does not
    interval: 1m
    input_series:
      - { series: 'dynamiccl_switches_total{collective="all_reduce",size="1024"}', values: 0+4x20 }
      - { series: 'dynamiccl_switches_total{collective="all_reduce",size="4096"}', values: 0 30x19 }
    alert_rule_test:
      - { eval_time: 4m, alertname: DynamicclFlapping, exp_alerts: [] }
      - eval_time: 20m
        alertname: DynamicclFlapping
        exp_alerts:
          - exp_labels: { severity: info, collective: all_reduce, size: "1024" }
            exp_annotations: { summary: "The best arm for all_reduce of 1024 bytes keeps changing" }
