question: With equal parameters and equal steps, what does looping the same blocks buy?
notes:
  - The arms take the same number of steps, so a model with more unrolls spends more FLOPs. iso_flop holds FLOPs equal.
budget: {steps: 2000}
ladder: [0.25, 0.5]
# Two blocks of width 32, or three or four narrower ones.
constraints:
  parameters: {min: 18e3, max: 22e3}

task: {kind: pointer, states: 16, max_hops: 4}
eval:
  times: 4
  test: [{mapping: cycle, hops: [2, 4, 6, 8, 12], examples: 256}]
model:
  width: {choice: [20, 24, 28, 32]}
  mlp_width: {choice: [48, 64, 80]}
  depth: {int: [2, 4]}
  heads: {choice: [2, 4]}
train:
  optimizer: muon
  batch_size: 32
  lr: {log_uniform: [2e-3, 1.5e-2]}

arms:
  fixed: {}
  looped:
    model:
      loop: {kind: fixed, unrolls: {int: [2, 4]}}
    train:
      dense_supervision: {choice: [false, true]}
  aligned:
    model:
      loop: {kind: aligned, margin: {int: [0, 2]}}
    train:
      dense_supervision: {choice: [false, true]}

search: {trials_per_arm: 8, startup_trials: 5, repeats: 5}
confirm: {seeds: 5, metric: test/accuracy, baseline: fixed, margin: 0.02}
checkpoints: {keep: winners}

scales:
  smoke:
    budget: {steps: 8}
    ladder: []
    eval: {examples: 128, times: 4}
    search: {trials_per_arm: 3, repeats: 1}
    confirm: {seeds: 2}
  paper:
    budget: {steps: 25_000}
    ladder: []
    constraints:
      parameters: {min: 790e3, max: 870e3}
    task: {states: 64, max_hops: 8}
    eval:
      examples: 4096
      times: 32
      test: [{mapping: cycle, hops: [4, 8, 16, 24, 40]}]
    model:
      width: {choice: [96, 112, 128, 176]}
      mlp_width: {choice: [384, 512, 768]}
      depth: {int: [2, 8]}
      heads: {choice: [2, 4, 8]}
    train:
      batch_size: 256
      optimizer: {choice: [adamw, muon]}
      lr: {log_uniform: [3e-4, 5e-3]}
    search: {trials_per_arm: 24, startup_trials: 8}
