groups:
  - name: qfleet
    rules:
      - alert: LearnerStalled
        expr: increase(qfleet_updates_total[5m]) == 0
        for: 5m
        annotations:
          summary: The learner has made no update for 10 minutes.
      - alert: ActorsLost
        expr: >-
          qfleet_actors_wanted - on (job, instance)
          sum by (job, instance) (qfleet_actor_silence_seconds < bool 120) > 0
        for: 3m
        annotations:
          summary: Some actors send no heartbeat, or have not been scheduled.
      - alert: Diverging
        # PopArt normalizes the gradients, so one threshold suits any task.
        expr: quantile_over_time(0.5, qfleet_gradient_norm[5m]) > 1000
        for: 5m
        annotations:
          summary: The gradient norm is very high. Lower algorithm.lr.
      - alert: CheckpointOld
        expr: qfleet_checkpoint_age_seconds - 2 * qfleet_checkpoint_period_seconds > 120
        for: 1m
        annotations:
          summary: Checkpoints are not being written.
      - alert: PolicyLag
        expr: quantile_over_time(0.5, qfleet_policy_lag_updates[5m]) > 5000
        for: 5m
        annotations:
          summary: Actors use stale weights. Lower actors.segment or replay.ratio.
      - alert: DriverGone
        # A run that ends normally also fires it, for a few minutes.
        expr: up + on (job, instance) 0 * last_over_time(qfleet_env_steps_total[10m]) == 0
        for: 2m
        annotations:
          summary: The driver has stopped answering. Check whether its run ended or died.
