# Deployments for one study. docs/operations.md has the steps.
#
#   prefect work-pool create farfield --type process
#   FARFIELD_STUDY=/absolute/path/study.yaml prefect deploy --all
#   prefect worker start --pool farfield
name: farfield
pull: []  # the worker has farfield installed, so there is no code to fetch

deployments:
  - name: nightly
    description: Reread the study, and compute whatever is new.
    entrypoint: farfield.flows.pipeline.refresh
    parameters: &study
      study: "{{ $FARFIELD_STUDY }}"
    schedules:
      - {cron: "0 2 * * *", timezone: UTC}
    # After an outage the missed runs would otherwise all start together.
    concurrency_limit: &one_at_a_time {limit: 1, collision_strategy: CANCEL_NEW}
    work_pool: &pool {name: farfield}

  - name: on-demand
    description: Compute the models that the parameter `models` lists, or all of them.
    entrypoint: farfield.flows.pipeline.refresh
    parameters:
      study: "{{ $FARFIELD_STUDY }}"
      models: []
    concurrency_limit: {limit: 2, collision_strategy: ENQUEUE}
    work_pool: *pool

  - name: weekly-verify
    description: Check every checksum in the study's store.
    entrypoint: farfield.flows.pipeline.verify
    parameters: *study
    schedules:
      - {cron: "0 5 * * 0", timezone: UTC}
    concurrency_limit: *one_at_a_time
    work_pool: *pool

  # Set these variables too, and make the schedule active. docs/monitoring.md has the steps.
  - name: monitor
    description: Test each new batch of images for drift, and emit an event for each alarm.
    entrypoint: farfield.flows.pipeline.monitor
    parameters:
      detector: "{{ $FARFIELD_DETECTOR }}"
      folder: "{{ $FARFIELD_BATCHES }}"
      store: "{{ $FARFIELD_STORE }}"
      study: "{{ $FARFIELD_STUDY }}"
    schedules:
      - {cron: "0 * * * *", timezone: UTC, active: false}
    concurrency_limit: *one_at_a_time
    work_pool: *pool
