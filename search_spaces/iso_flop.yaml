question: On how many fewer training FLOPs does a looped transformer learn pointer chasing than a fixed-depth one?
budget: {flops: 2.4e10}
ladder: [0.25, 0.5]

task: {kind: pointer, states: 7, max_hops: 4}
eval:
  times: 4
  # On one cycle through all states, stopping early is right only where the hop counts agree modulo the states.
  test: [{mapping: cycle, hops: [2, 4, 6, 8, 12], examples: 256}]
model:
  width: {choice: [12, 16]}
  depth: {int: [1, 2]}
  mlp_ratio: 2
  heads: {choice: [2, 4]}
train:
  optimizer: muon
  batch_size: 16
  lr: {log_uniform: [6e-3, 2.5e-2]}
  dense_supervision: {choice: [false, true]}

# All four have the same choices. They differ in whether the unrolls share their weights, and in whether their count
# follows the hop count.
arms:
  fixed:
    about: a stack of separate blocks
    model: {tied: false, loop: {kind: fixed, unrolls: {int: [2, 4]}}}
  looped:
    about: a loop of a set length
    model: {loop: {kind: fixed, unrolls: {int: [2, 4]}}}
  aligned:
    about: a loop that is told the hop count
    model: {loop: {kind: aligned, margin: {int: [0, 1]}}}
  aligned_untied:
    about: a stack that is told the hop count
    model: {tied: false, loop: {kind: aligned, margin: {int: [0, 1]}}}

search: {trials_per_arm: 8, startup_trials: 5, repeats: 8, seed: 41}
confirm: {seeds: 4, metric: test/accuracy, baseline: fixed, target: 0.9, span: 2}

scales:
  smoke:
    budget: {flops: 2e9}
    ladder: [0.5]
    eval: {examples: 128}
    search: {trials_per_arm: 3, repeats: 2}
    confirm: {seeds: 2, span: null}
  long:
    confirm: {span: 1.5}
    search: {max_repeats: 128}
  paper:
    budget: {flops: 2.19e15}
    ladder: [0.0625, 0.25]
    task: {states: 64, max_hops: 8}
    eval:
      examples: 4096
      times: 32
      test: [{mapping: cycle, hops: [4, 8, 16, 24, 40]}]
    model:
      width: {int: [64, 192], step: 32}
      mlp_ratio: 4
      heads: {choice: [2, 4, 8]}
    train:
      batch_size: {choice: [128, 256, 512]}
      optimizer: {choice: [adamw, muon]}
      lr: {log_uniform: [3e-4, 5e-3]}
    arms.fixed.model.loop.unrolls: {int: [2, 8]}
    arms.looped.model.loop.unrolls: {int: [2, 8]}
    arms.aligned.model.loop.margin: {int: [0, 4]}
    arms.aligned_untied.model.loop.margin: {int: [0, 4]}
    search: {trials_per_arm: 24, startup_trials: 8, repeats: 5}
    confirm: {seeds: 5, span: null}
    checkpoints: {keep: winners}
