question: How do layers and heads change what tied and untied transformers learn, transfer and forget?
notes:
  - After Redman, Johnson and Robinson, arXiv 2605.05495. The experiences, the metrics and the training recipe are our reconstruction.
budget: {steps: 1650}

task: {kind: lego, group: d3, variables: 6, supervised: 4, names: 10, encoding: compact}
model: {width: 64, mlp_width: 128}
train:
  optimizer: muon
  lr: 4e-3
  examples: 20_000
  stage_order: by_seed
stages:
  - task: {experiences: 0}
  - task: {experiences: 1}
  - task: {experiences: 2}
eval: {examples: 512, times: 18}

sweep: {model.heads: [1, 4]}
arms:
  tied:
    sweep: {model.loop.unrolls: [2, 4, 6]}
  untied:
    sweep: {model.depth: [2, 4, 6]}

asha: false
confirm:
  seeds: 6  # one for each order of the experiences
  metric: test/generalization_accuracy
  pairs:
    - [tied-heads_4-unrolls_6, untied-heads_4-depth_6]
    # More layers, and then more heads.
    - [tied-heads_4-unrolls_6, tied-heads_4-unrolls_2]
    - [untied-heads_4-depth_6, untied-heads_4-depth_2]
    - [tied-heads_4-unrolls_6, tied-heads_1-unrolls_6]
    - [untied-heads_4-depth_6, untied-heads_1-depth_6]

scales:
  smoke:
    budget: {steps: 3}
    eval: {examples: 32, times: 3}
    model: {width: 16, mlp_width: 16}
    confirm: {seeds: 1}
  paper:
    checkpoints: {keep: last}
    budget: {steps: 36_000}
    task: {names: 26, encoding: published}
    eval: {examples: 6000, times: 60}
    model: {width: 768, mlp_width: 3072, norm: post, zero_init: false}
    train: {optimizer: adamw, lr: 5e-5, batch_size: 500, examples: 60_000}
    sweep: {model.heads: [1, 2, 4, 8, 12]}
    arms.tied.sweep: {model.loop.unrolls: [2, 4, 6, 8, 12]}
    arms.untied.sweep: {model.depth: [2, 4, 6, 8, 12]}
    confirm: {seeds: 5}
