question: Can a loop that never trains on more than 8 unrolls read a hop count, and stop by itself after 1,010?
notes:
  - No arm is given its unroll count when it is scored. Each reads the hop count as 10 binary digits.
  - counting extrapolates in unrolls, and not in the hop count's encoding.
budget: {steps: 2500}

task: {kind: pointer, states: 64, max_hops: 1023, hop_digits: 10, hop_draw: counting}
# On a cycle only the hop count modulo 64 matters. Training reaches 1 to 8, validation 36, and the test 16, 40 and 50.
eval:
  examples: 512
  times: 4
  task: {max_hops: 8}
  val: [{mapping: cycle, hops: 100, examples: 64}]
  test:
    - {mapping: cycle, hops: [4, 16, 40]}
    - {mapping: cycle, hops: 1010, examples: 256}
objective: {metric: val/cycle_hops_100/loss}
model:
  width: 96
  mlp_width: 192
  heads: 4
  frozen_context: true
  unroll_norm: true
  loop: {kind: halting, rule: supervised, max_unrolls: 8, scored_cap: 1200}
train: {batch_size: 128, optimizer: muon, lr: 5e-3}

arms:
  counting:
    task: {count_loss: true}
    train: {dense_supervision: true}
  no_count_loss:
    train: {dense_supervision: true}
  # A learned rule has only final answers to go by, so it trains on the chases that it can finish.
  learned:
    task: {max_hops: 8, hop_draw: uniform}
    model: {loop: {rule: ponder}}

confirm: {seeds: 5, metric: test/cycle_hops_1010/accuracy, baseline: counting}

scales:
  smoke:
    budget: {steps: 4}
    eval:
      examples: 16
      times: 2
      val: [{mapping: cycle, hops: 100, examples: 4}]
      test: [{mapping: cycle, hops: [40, 1010], examples: 4}]
    model: {width: 16, mlp_width: 32, loop: {scored_cap: 32}}
    train: {batch_size: 16}
    confirm: {seeds: 2}
  paper:
    budget: {steps: 25_000}
    eval: {examples: 4096, times: 16}
    model: {width: 128, mlp_width: 512}
    train:
      batch_size: 1024
      lr: {log_uniform: [1e-3, 1e-2]}
    search: {trials_per_arm: 8, repeats: 5}
    asha: false
