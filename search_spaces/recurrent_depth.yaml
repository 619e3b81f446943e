question: Does recurrent depth help pointer chasing, and does any of the nine published models generalize in length?
notes:
  - The arms and the published figures are those of the study eac123/ptr-recurrent-depth.
  - The arms take equal steps (fixed_4_long four times as many), so their FLOPs differ.
  - The source does not give its tokens, warm-up, weight decay or clipping. Those are our choices.
  - margin_4_dense has a stem as well as dense supervision, as in the source.
  - The laptop size has 12 states and uses Muon, to make up for far fewer steps. The paper scale uses AdamW.
budget: {steps: 4000}

task: {kind: pointer, states: 12, max_hops: 8}
eval:
  times: 4
  test:
    - {hops: [16, 32, 64]}
    - {mapping: cycle, hops: [4, 8, 10, 12]}
    - hops: [1, 2, 3, 4, 6, 8, 16, 64]
      unrolls: &unrolls [1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15, 16]
      examples: 256
model: {width: 32, mlp_width: 64, heads: 2, unroll_embeddings: true}
# Each arm's rate is the best of 1.5e-3, 3e-3, 6e-3 and 1.2e-2 by validation loss, on one seed that no study uses.
train: {optimizer: muon, batch_size: 32, lr: 6e-3}

arms:
  fixed_4:
    model: {depth: 4}
    published:
      parameters: 829_696
      flops: 2.19e15
      scores: {test/accuracy: 0.487, test/function_hops_64/accuracy: 0.102, test/function_hops_64.best_unrolls/accuracy: 0.123}
  rec_2x2:
    model: {depth: 2, loop: {unrolls: 2}}
    train: {lr: 1.2e-2}
    published:
      parameters: 433_152
      flops: 2.19e15
      scores: {test/accuracy: 0.580, test/function_hops_64/accuracy: 0.177, test/function_hops_64.best_unrolls/accuracy: 0.195}
  rec_1x4:
    model: {loop: {unrolls: 4}}
    train: {lr: 1.2e-2}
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
    train: {lr: 3e-3}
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
    train: {lr: 3e-3}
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
confirm:
  seeds: 8
  margin: 0.02
  pairs:
    # Tying helps at equal FLOPs.
    - [rec_2x2, fixed_4]
    - [rec_1x4, fixed_4]
    - [rec_4x4, fixed_4_long]
    # A margin rescues the aligned loop, and dense supervision helps further.
    - [margin_4, aligned]
    - [margin_4_dense, margin_4]

scales:
  smoke:
    budget: {steps: 2}
    eval:
      examples: 16
      times: 2
      test: [{hops: 64}, {hops: [1, 2, 64], unrolls: [1, 2, 4]}]
    confirm: {seeds: 2}
  long:
    ladder: [0.25, 0.5, 2]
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
    model: {width: 128, mlp_width: 512, heads: 4}
    train: {optimizer: adamw, lr: 1e-3, batch_size: 256}
    arms:
      rec_2x2: {train: {lr: 1e-3}}
      rec_1x4: {train: {lr: 1e-3}}
      rec_4x4: {train: {lr: 1e-3}}
      margin_4: {train: {lr: 1e-3}}
    confirm: {seeds: 5}
