question: Can a transformer follow chains that cross between experiences which it learned one by one?
notes:
  - After Redman, Johnson and Robinson, arXiv 2605.05495. The experiences, the metrics and the training recipe are our reconstruction.
  - The verdict rests on the test chains whose supervised part crosses from one experience to another.
budget: {steps: 1650}

task: {kind: lego, group: d3, variables: 6, supervised: 4, names: 10, encoding: compact, shared_element: true, mixed: true}
model: {width: 64, mlp_width: 128, heads: 4}
train:
  optimizer: muon
  lr: 4e-3
  examples: 20_000
eval: {examples: 1024, times: 6}

arms:
  tied_one_by_one:
    model: &tied {loop: {unrolls: 6}}
    stages: &one_by_one
      - task: {experiences: 0}
      - task: {experiences: 1}
      - task: {experiences: 2}
  tied_replay:
    model: *tied
    train: {replay: 200}
    stages: *one_by_one
  tied_incremental:
    model: *tied
    stages: &incremental
      - task: {experiences: [0]}
      - task: {experiences: [0, 1]}
      - task: {experiences: [0, 1, 2]}
  tied_full:
    model: *tied
  untied_one_by_one:
    model: &untied {depth: 6}
    stages: *one_by_one
  untied_replay:
    model: *untied
    train: {replay: 200}
    stages: *one_by_one
  untied_incremental:
    model: *untied
    stages: *incremental
  untied_full:
    model: *untied

asha: false
confirm:
  seeds: 5
  metric: test/crossing/accuracy
  margin: 0.05
  pairs:
    - [tied_incremental, tied_one_by_one]
    - [untied_incremental, untied_one_by_one]
    - [tied_incremental, untied_incremental]
    - [tied_replay, untied_replay]

scales:
  smoke:
    budget: {steps: 3}
    eval: {examples: 64, times: 3}
    model: {width: 16, mlp_width: 16}
    confirm: {seeds: 1}
  long:  # tied against untied, with equal tuning
    arms: {tied_one_by_one: null, untied_one_by_one: null, tied_full: null, untied_full: null}
    train:
      lr: {log_uniform: [1e-3, 1.6e-2]}
    objective: {metric: val/crossing/accuracy}
    search: {trials_per_arm: 4, repeats: 5}
  paper:
    budget: {steps: 36_000}
    task: {names: 26, encoding: published}
    eval: {examples: 6000, times: 60}
    model: {width: 768, mlp_width: 3072, heads: 12, norm: post, zero_init: false}
    train: {optimizer: adamw, lr: 5e-5, batch_size: 500, examples: 60_000}
    arms:
      tied_one_by_one: &deep_tied
        model: {loop: {unrolls: 12}}
      tied_replay: {<<: *deep_tied, train: {replay: 600}}
      tied_incremental: *deep_tied
      tied_full: *deep_tied
      untied_one_by_one: &deep_untied
        model: {depth: 12}
      untied_replay: {<<: *deep_untied, train: {replay: 600}}
      untied_incremental: *deep_untied
      untied_full: *deep_untied
