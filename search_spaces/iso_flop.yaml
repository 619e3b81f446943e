question: At equal training FLOPs, does a looped or a fixed-depth transformer learn pointer chasing better?
budget: {flops: 8e11}

task: {kind: pointer, states: 16, max_hops: 4}
eval:
  # On one cycle through all states, stopping early is never right: these slices allow no luck.
  test: [{mapping: cycle, hops: [2, 4, 6, 8, 12]}]
model:
  width: 64
  mlp_width: 128
  heads: {choice: [2, 4, 8]}
train:
  optimizer: muon
  lr: {log_uniform: [2e-3, 1.5e-2]}

arms:
  fixed:
    model:
      depth: {int: [2, 5]}
  looped:
    model:
      depth: {int: [1, 2]}
      loop: {kind: fixed, unrolls: {int: [2, 6]}}
    train:
      dense_supervision: {choice: [false, true]}
  aligned:
    model:
      depth: {int: [1, 2]}
      loop: {kind: aligned, margin: {int: [0, 4]}}
    train:
      dense_supervision: {choice: [false, true]}

search: {trials_per_arm: 9, startup_trials: 6}
confirm: {seeds: 5, metric: test/accuracy}

scales:
  smoke:
    budget: {flops: 1e10}
    eval: {examples: 128, times: 4}
    search: {trials_per_arm: 3}
    confirm: {seeds: 2}
  paper:
    budget: {flops: 2.19e15}
    task: {states: 64, max_hops: 8}
    eval:
      examples: 4096
      times: 32
      test: [{mapping: cycle, hops: [4, 8, 16, 24, 40]}]
    model: {width: 128, mlp_width: 512}
    train:
      batch_size: 256
      optimizer: {choice: [adamw, muon]}
      lr: {log_uniform: [3e-4, 5e-3]}
    arms.fixed.model.depth: {int: [2, 8]}
    arms.looped.model.loop.unrolls: {int: [2, 8]}
    search: {trials_per_arm: 24, startup_trials: 8}
