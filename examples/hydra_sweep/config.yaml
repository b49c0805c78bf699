defaults:
  - override hydra/launcher: slurmfun
  - _self_

rate: 0.01
steps: 100

hydra:
  launcher:
    mem: 300M
    time: 5m
    retries: { times: 2, mem: 2 }
