# promtool test rules alerts_test.yml
rule_files: [alerts.yml]
evaluation_interval: 1m
tests:
  - name: a run that is healthy for 20 minutes, and then triggers every alert
    interval: 1m
    input_series:
      - {series: qfleet_updates_total, values: 0+100x20 2000x20}
      - {series: qfleet_actors_wanted, values: 2x41}
      - {series: 'qfleet_actor_silence_seconds{actor="0"}', values: 1x41}
      - {series: 'qfleet_actor_silence_seconds{actor="1"}', values: 1x20 60+60x20}
      - {series: qfleet_gradient_norm, values: 1x9 99999 1x9 5000x20}
      - {series: qfleet_checkpoint_period_seconds, values: 60x41}
      - {series: qfleet_checkpoint_age_seconds, values: 59x20 60+60x20}
      - {series: qfleet_policy_lag_updates, values: 50x20 9000x20}
    promql_expr_test:
      - expr: count(count_over_time(ALERTS{alertstate="firing"}[20m]))
        eval_time: 20m
        exp_samples: []
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 38m
        exp_samples:
          - {labels: '{alertname="LearnerStalled"}', value: 1}
          - {labels: '{alertname="ActorsLost"}', value: 1}
          - {labels: '{alertname="Diverging"}', value: 1}
          - {labels: '{alertname="CheckpointOld"}', value: 1}
          - {labels: '{alertname="PolicyLag"}', value: 1}
  - name: a driver that goes after 5 minutes, beside a target that never had a run
    interval: 1m
    input_series:
      - {series: 'up{job="qfleet", instance="a"}', values: 1x5 0x20}
      - {series: 'up{job="qfleet", instance="b"}', values: 0x25}
      - {series: 'qfleet_env_steps_total{job="qfleet", instance="a"}', values: 0+100x5 stale}
    promql_expr_test:
      - expr: count(ALERTS{alertname="DriverGone"})
        eval_time: 5m
        exp_samples: []
      - expr: count by (instance) (ALERTS{alertname="DriverGone", alertstate="firing"})
        eval_time: 9m
        exp_samples: [{labels: '{instance="a"}', value: 1}]
