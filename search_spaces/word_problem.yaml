question: Does a tied block learn to multiply in A5 where untied layers do not, and how many positions does an unroll solve?
notes:
  - Zhang et al. (arXiv 2607.20594) find that an unroll solves the trained length over the trained unrolls.
  - The length, the positions, the rate and the batch size were chosen on the validation split, so that the arms learn.
budget: {flops: 4e12}

task: {kind: word_problem, group: a5, length: 4, min_length: 2}
eval:
  times: 4
  test:
    - {length: [2, 3, 4, 5, 6, 8, 12, 16], examples: 256}
    - {length: [2, 3, 4, 5, 6, 8, 12, 16], unrolls: [1, 2, 3, 4, 5, 6, 8, 12, 16, 32], examples: 256}
model: {width: 64, mlp_ratio: 2, heads: 4, positions: alibi}
train: {optimizer: muon, batch_size: 64, lr: 8e-3, curriculum: 0.6}

arms:
  untied:
    model: {depth: 4}
  tied:
    model: {unroll_norm: true, input_injection: true, loop: {unrolls: 4}}
  aligned:
    model: {unroll_norm: true, input_injection: true, loop: {kind: aligned}}
  # These two are there for their speed, and get no verdict. The slow one has as many steps as tied.
  tied_fast:
    model: {unroll_norm: true, input_injection: true, loop: {unrolls: 2}}
  tied_slow:
    budget: {times: 2}
    model: {unroll_norm: true, input_injection: true, loop: {unrolls: 8}}

confirm: {seeds: 5, metric: test/accuracy, pairs: [[tied, untied], [aligned, untied]], margin: 0.02}

scales:
  smoke:
    budget: {flops: 2e8}
    eval:
      examples: 16
      times: 2
      test: [{length: [4, 16]}, {length: [2, 4, 16], unrolls: [1, 2, 4]}]
    model: {width: 16}
    train: {batch_size: 16}
    confirm: {seeds: 2}
  paper:
    budget: {flops: 4e15}
    task: {length: 32}
    eval:
      examples: 4096
      times: 16
      test:
        - {length: [2, 4, 8, 16, 24, 32, 48, 64, 96, 128], examples: 1024}
        - {length: [2, 4, 8, 16, 24, 32, 48, 64, 96, 128], unrolls: [1, 2, 4, 8, 16, 32, 64, 128, 256], examples: 1024}
    model: {width: 128, mlp_ratio: 4}
    train:
      batch_size: 256
      lr: {log_uniform: [1e-3, 1e-2]}
    arms.untied.model.depth: 32
    arms.tied.model.loop.unrolls: 32
    arms.tied_fast.model.loop.unrolls: 16
    arms.tied_slow.model.loop.unrolls: 64
    search: {trials_per_arm: 8, repeats: 5}
    asha: false
    checkpoints: {keep: winners}
