# The scheduler's site file: splitfl scheduler -c JOB.yaml -c parties/scheduler.yaml
# It runs on the owner's side, sees scalars only, and needs no framework and no data.
parties:
  scheduler:
    address: 127.0.0.1:7400  # what the embedding and the head dial
    listen: null             # what to bind, where that differs, such as 0.0.0.0:7400
  backbone:
    address: 127.0.0.1:7401  # the provider's one open port
