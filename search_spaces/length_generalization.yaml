question: Trained on at most 8 hops, which looped transformer follows a chain for 40, 64 or 1,010?
notes:
  - published_dense is the best recipe of the study eac123/ptr-recurrent-depth, at this study's width and FLOPs.
budget: {flops: 1e12}

task:
  kind: pointer
  states: 64
  max_hops: 8
  hop_token: {choice: [false, true]}
# On a cycle only the hop count modulo 64 matters. Training has 1 to 8, validation 36, and the test 16, 40 and 50.
eval:
  examples: 512
  times: 4
  val: [{mapping: cycle, hops: 100, examples: 128}]
  test:
    - {hops: [16, 64]}
    - {mapping: cycle, hops: [8, 16, 40]}
    - {mapping: cycle, hops: 1010, examples: 256}
    - {hops: [1, 2, 4, 8, 12, 16], unrolls: [1, 2, 4, 8, 12, 16], examples: 128}
objective: {metric: val/cycle_hops_100/loss}
model:
  width: 64
  mlp_width: 128
  heads: 4
  loop: {kind: aligned}
  input_injection: {choice: [false, true]}
  unroll_norm: {choice: [false, true]}
train:
  batch_size: 128
  optimizer: muon
  lr: {log_uniform: [2e-3, 8e-3]}
  dense_supervision: {choice: [false, true]}
  curriculum: {choice: [0, 0.5]}

arms:
  frozen_context:
    model: {frozen_context: true}
  full_context:
    train: {batch_size: 16}  # an example costs 20 times as much, so a small batch keeps some steps
  published_dense:
    task: {hop_token: true}
    model:
      stem: 1
      loop: {margin: 4}
      unroll_embeddings: true
      input_injection: false
      unroll_norm: false
    train: {batch_size: 16, optimizer: adamw, lr: 1e-3, dense_supervision: true, curriculum: 0}

search: {trials_per_arm: 10, startup_trials: 5}
# These models learn in a jump, and until half-way the ones that will win have the worst loss.
asha: {first_rung: 0.75}
confirm: {seeds: 5, metric: test/cycle_hops_40/accuracy, baseline: published_dense}

scales:
  smoke:
    budget: {flops: 4e9}
    eval:
      examples: 16
      times: 2
      val: [{mapping: cycle, hops: 100, examples: 4}]
      test: [{mapping: cycle, hops: 40}]
    search: {trials_per_arm: 2}
    confirm: {seeds: 2}
  # Nothing is searched, and the three main arms have the steps to solve the trained range, so that only extrapolation differs.
  long:
    notes:
      - The budgets are steps, and not FLOPs. A frozen context spends a sixteenth of the FLOPs of a full one.
      - published_dense is the best recipe of the study eac123/ptr-recurrent-depth, with our optimizer and a curriculum.
        It has the larger width and the three times as many steps that it needs to solve the trained range.
    budget: {steps: 12_000}
    task: {hop_token: false}
    model: {width: 32, mlp_width: 64, heads: 2, input_injection: true, unroll_norm: true}
    train: {batch_size: 16, lr: 5e-3, dense_supervision: true, curriculum: 0.5}
    arms:
      published_dense:
        budget: {times: 3}
        model: {width: 48, mlp_width: 96, heads: 3}
        train: {optimizer: muon, lr: 1.5e-3, curriculum: 0.7}
      frozen_no_norm: {model: {frozen_context: true, unroll_norm: false}}
      frozen_no_injection: {model: {frozen_context: true, input_injection: false}}
      frozen_no_dense: {model: {frozen_context: true}, train: {dense_supervision: false}}
      full_no_norm: {model: {unroll_norm: false}}
      full_no_injection: {model: {input_injection: false}}
      full_no_dense: {train: {dense_supervision: false}}
    asha: false
    confirm:
      seeds: 6
      margin: 0.05
      pairs:
        - [frozen_context, published_dense]
        - [full_context, frozen_context]
        - [frozen_no_norm, frozen_context]
        - [frozen_no_injection, frozen_context]
        - [frozen_no_dense, frozen_context]
        - [full_no_norm, full_context]
        - [full_no_injection, full_context]
        - [full_no_dense, full_context]
  paper:
    budget: {flops: 5.15e15}  # what the published recipe was trained with
    eval: {examples: 4096, times: 16}
    model: {width: 128, mlp_width: 512}
    train:
      batch_size: 256
      lr: {log_uniform: [3e-4, 5e-3]}
    arms.frozen_context.train.batch_size: 4096
    arms.full_context.train.batch_size: 256
    arms.published_dense.train.batch_size: 256
    search: {trials_per_arm: 24, startup_trials: 8}
