question: Does recurrent depth help pointer chasing, and does any of the nine published models generalize in length?
notes:
  - The arms and the published figures are those of the study eac123/ptr-recurrent-depth.
  - The arms take equal steps (fixed_4_long four times as many), so their FLOPs differ.
  - The source does not give its tokens, warm-up, weight decay or clipping. Those are our choices.
  - The laptop size has 16 states and uses Muon, to make up for far fewer steps. The paper scale uses AdamW.
budget: {steps: 800}

task: {kind: pointer, states: 16, max_hops: 8}
eval:
  times: 5
  test:
    - {hops: [16, 32, 64]}
    - {mapping: cycle, hops: [4, 8, 12]}
    - hops: [1, 2, 3, 4, 6, 8, 16, 64]
      unrolls: &unrolls [1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15, 16]
      examples: 256
model: {width: 64, mlp_width: 128, heads: 4, unroll_embeddings: true}
train: {optimizer: muon, lr: 5e-3}

arms:
  fixed_4:
    model: {depth: 4}
    published:
      parameters: 829_696
      flops: 2.19e15
      scores: {test/accuracy: 0.487, test/function_hops_64/accuracy: 0.102, test/function_hops_64.best_unrolls/accuracy: 0.123}
  rec_2x2:
    model: {depth: 2, loop: {unrolls: 2}}
    published:
      parameters: 433_152
      flops: 2.19e15
      scores: {test/accuracy: 0.580, test/function_hops_64/accuracy: 0.177, test/function_hops_64.best_unrolls/accuracy: 0.195}
  rec_1x4:
    model: {loop: {unrolls: 4}}
    published:
      parameters: 234_880
      flops: 2.19e15
      scores: {test/accuracy: 0.761, test/function_hops_64/accuracy: 0.107, test/function_hops_64.best_unrolls/accuracy: 0.115}
  rec_1x_dynamic:
    model: {loop: {kind: dynamic, min_unrolls: 2, max_unrolls: 8}}
    published:
      parameters: 234_880
      flops: 2.73e15
      scores: {test/accuracy: 0.899, test/function_hops_64/accuracy: 0.103, test/function_hops_64.best_unrolls/accuracy: 0.195}
  rec_4x4:
    model: {depth: 4, loop: {unrolls: 4}}
    published:
      parameters: 829_696
      flops: 8.68e15
      scores: {test/accuracy: 1.0, test/function_hops_64/accuracy: 0.251, test/function_hops_64.best_unrolls/accuracy: 0.269}
  fixed_4_long:
    model: {depth: 4}
    budget: {times: 4}
    published:
      parameters: 829_696
      flops: 8.74e15
      scores: {test/accuracy: 0.716, test/function_hops_64/accuracy: 0.171, test/function_hops_64.best_unrolls/accuracy: 0.172}
  aligned:
    model: {loop: {kind: aligned}}
    published:
      parameters: 240_256
      flops: 2.46e15
      scores: {test/accuracy: 0.106, test/function_hops_64/accuracy: 0.017, test/function_hops_64.best_unrolls/accuracy: 0.139}
  margin_4:
    model: {loop: {kind: aligned, margin: 4}}
    published:
      parameters: 242_048
      flops: 4.62e15
      scores: {test/accuracy: 0.262, test/function_hops_64/accuracy: 0.029, test/function_hops_64.best_unrolls/accuracy: 0.196}
  margin_4_dense:
    model: {stem: 1, loop: {kind: aligned, margin: 4}}
    train: {dense_supervision: true}
    published:
      parameters: 440_320
      flops: 5.15e15  # the source's 4.62e15 leaves out the stem
      scores: {test/accuracy: 1.0, test/function_hops_64/accuracy: 0.075, test/function_hops_64.best_unrolls/accuracy: 0.437}

asha: false
confirm: {seeds: 3, baseline: fixed_4}  # as many seeds as the source has

scales:
  smoke:
    budget: {steps: 2}
    eval:
      examples: 16
      times: 2
      test: [{hops: 64}, {hops: [1, 2, 64], unrolls: [1, 2, 4]}]
    confirm: {seeds: 2}
  paper:
    budget: {steps: 25_000}
    task: {states: 64}
    eval:
      examples: 4096
      times: 25
      test:
        - {hops: [12, 16, 32, 64]}
        - {mapping: cycle, hops: [4, 8, 16, 40]}
        - {states: [16, 32]}
        - {hops: [1, 2, 3, 4, 5, 6, 7, 8, 12, 16, 32, 64], unrolls: *unrolls}
    model: {width: 128, mlp_width: 512}
    train: {optimizer: adamw, lr: 1e-3, batch_size: 256}
    confirm: {seeds: 5}
