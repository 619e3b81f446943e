question: Over three experiences in turn, does a tied transformer generalize, transfer and remember better than an untied one?
notes:
  - &source After Redman, Johnson and Robinson, arXiv 2605.05495. The experiences, the metrics and the training recipe are our reconstruction.
  - tied and untied differ only in sharing one block, so their FLOPs differ only in the optimizer. untied_narrow has the parameters of tied.
budget: {steps: 1650}

task: {kind: lego, group: d3, variables: 6, supervised: 4, names: 10, encoding: compact}
model: {width: 64, mlp_width: 128, heads: 4}
train:
  optimizer: muon
  lr: 4e-3
  examples: 20_000
  stage_order: by_seed
stages:
  - task: {experiences: 0}
  - task: {experiences: 1}
  - task: {experiences: 2}
eval: {examples: 512, times: 45}

arms:
  tied: &tied
    model: {loop: {unrolls: 6}}
  untied: &untied
    model: {depth: 6}
  untied_narrow:
    model: {depth: 6, width: 28, mlp_width: 44}
  tied_replay:
    <<: *tied
    sweep: {train.replay: [20, 200]}  # 0.1% and 1% of an experience
  untied_replay:
    <<: *untied
    sweep: {train.replay: [20, 200]}

asha: false
# There is a seed for each order of the experiences.
confirm: {seeds: 6, metric: test/generalization_accuracy, baseline: untied}

scales:
  smoke:
    budget: {steps: 3}
    eval: {examples: 32, times: 3}
    model: {width: 16, mlp_width: 16}
    confirm: {seeds: 2}
  long:  # tied against untied, with equal tuning, and at each of four rates
    notes:
      - *source
      - The search sees only the end of training, when two of the three experiences are forgotten. So fixed rates are compared too.
    train:
      lr: {log_uniform: [1e-3, 1.6e-2]}
    arms:
      untied_narrow: null
      tied_replay: null
      untied_replay: null
      tied_fixed: {<<: *tied, sweep: &rates {train.lr: [2e-3, 4e-3, 8e-3, 1.6e-2]}}
      untied_fixed: {<<: *untied, sweep: *rates}
    objective: {metric: val/a5/accuracy}
    search: {trials_per_arm: 4, repeats: 6}
    confirm:
      pairs:
        - [tied, untied]
        - [tied_fixed-lr_0.002, untied_fixed-lr_0.002]
        - [tied_fixed-lr_0.004, untied_fixed-lr_0.004]
        - [tied_fixed-lr_0.008, untied_fixed-lr_0.008]
        - [tied_fixed-lr_0.016, untied_fixed-lr_0.016]
  paper:
    budget: {steps: 36_000}
    task: {names: 26, encoding: published}
    eval: {examples: 6000, times: 60}
    model: {width: 768, mlp_width: 3072, heads: 12, norm: post, zero_init: false}
    train: {optimizer: adamw, lr: 5e-5, batch_size: 500, examples: 60_000}
    arms:
      tied: &deep_tied
        model: {loop: {unrolls: 12}}
      untied: &deep_untied  # BERT
        model: {depth: 12}
      albert:
        model: {loop: {unrolls: 12}, embedding_width: 128, activation: gelu_tanh}
      untied_narrow:
        model: {depth: 12, width: 216, mlp_width: 936}
      tied_replay: {<<: *deep_tied, sweep: {train.replay: [60, 600]}}
      untied_replay: {<<: *deep_untied, sweep: {train.replay: [60, 600]}}
