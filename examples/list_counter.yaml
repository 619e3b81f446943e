question: With no loss on a count, can a loop that trains on at most 3 unrolls halt by itself after 26?
plugin: list_counter.py
budget: {steps: 40_000}
task: {kind: list_counter, states: 7, nodes: 27, max_hops: 4}
# Only the hop count modulo 7 decides the answer, so no count below is that of a trained one.
eval:
  examples: 512
  times: 4
  task: {max_hops: 3}
  val: [{hops: [6, 20], examples: 128}]
  test: [{hops: [5, 12, 26]}]
model:
  width: 48
  mlp_ratio: 2
  heads: 4
  frozen_context: true
  unroll_norm: true
  loop: {kind: halting, rule: supervised, max_unrolls: 3, scored_cap: 48, penalty: 4}
train: {batch_size: 64, optimizer: muon, lr: 5e-3, dense_supervision: true}
confirm: {seeds: 6, metric: test/hops_26/accuracy}
