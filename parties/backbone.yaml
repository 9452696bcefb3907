# The provider's site file: splitfl party --role backbone -c JOB.yaml -c parties/backbone.yaml
# The backbone dials nobody, and never opens the files that the job names under data.
parties:
  backbone:
    address: 127.0.0.1:7401  # what the other three dial
    listen: null             # what to bind, where that differs, such as 0.0.0.0:7401
    # engine: torch          # mindspore by default; torchrun implies torch
    device: cpu              # cpu | gpu | ascend
    precision: fp32          # fp32 | fp16 | bf16
    loss_scale: null         # on under fp16, as {initial: 1024, factor: 2, window: 1000}
    recompute: false         # true saves memory, for a second forward
    threads: null            # the engine's own choice
    seed: null               # for its first weights and its dropout, in place of the job's
