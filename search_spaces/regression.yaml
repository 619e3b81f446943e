question: On how many fewer training FLOPs does a looped transformer learn linear regression in context than a stack?
notes:
  - Both designs apply as many blocks to a token and search the same ranges. They differ in whether the blocks share their weights.
budget: {flops: 1e11}
ladder: [0.5]

task: {kind: regression, dimensions: 4, points: 12}
eval:
  times: 4
  test: [{unrolls: [1, 2, 3, 4, 6, 8, 16]}]
model:
  width: 24
  mlp_ratio: 2
  heads: 2
  # A model starts on a plateau, at the answer zero. With these two settings it leaves that much sooner.
  positions: rotary
  zero_init: false
  loop: {unrolls: 4}
train:
  optimizer: muon
  batch_size: 32
  lr: {log_uniform: [8e-3, 2.5e-2]}

arms:
  stack:
    about: a stack of separate blocks
    model: {tied: false}
  loop:
    about: one block in a loop

search: {trials_per_arm: 3, repeats: 8, seed: 2}
confirm: {seeds: 4, metric: test/error, baseline: stack, target: 0.05, span: 2.5}

scales:
  smoke:
    budget: {flops: 4e9}
    ladder: [0.5]
    eval: {examples: 128}
    search: {trials_per_arm: 2, repeats: 2}
    confirm: {seeds: 2, span: null}
  # The sizes of Garg et al. and Yang et al.
  paper:
    budget: {flops: 1e16}
    ladder: [0.0625, 0.25]
    task: {dimensions: 20, points: 41}
    eval:
      examples: 4096
      times: 32
      test: [{unrolls: [4, 8, 12, 24, 48]}]
    model:
      width: 256
      mlp_ratio: 4
      heads: 8
      loop: {unrolls: 12}
    train:
      batch_size: 64
      lr: {log_uniform: [1e-4, 3e-3]}
    search: {trials_per_arm: 6, repeats: 5}
    confirm: {seeds: 5, span: null}
    checkpoints: {keep: winners}
