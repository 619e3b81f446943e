question: At equal FLOPs, what gets a transformer to write a path forwards where teacher forcing stays at chance?
notes:
  - Each arm but the last makes one change to teacher_forced, so that it gets a verdict. The last searches over all of them.
  - dense and mixed_lengths change what the model is taught, since both show it the nodes next to the goal.
budget: {flops: 1.5e12}

task: {kind: path_star, degree: 2, length: 4, labels: 50, encoding: compact}
# With 3 or 4 layers, some seeds of future_tokens stay near 0.8 on the validation split.
model: {width: 32, mlp_width: 64, heads: 4, depth: 6}
train: {optimizer: muon, lr: 5e-3}
eval:
  times: 4
  task: {min_length: 4}  # every arm is asked for whole paths of full length
  test: [{temperature: [0.5, 1, 2], samples: 8, examples: 128}]
# The first step is the one that the shortcut cannot take. Its loss falls before the accuracy rises.
objective: {metric: val/first_step/loss}

arms:
  teacher_forced: {}
  large_batch:
    train: {batch_size: 256}
  hard_weight:
    task: {hard_weight: 8}
  masked:
    task: {mask: 0.5}
  future_tokens:
    task: {future_tokens: 3}
  mixed_lengths:
    task: {min_length: 3}
  looped:
    model: &looped {depth: 2, loop: {kind: aligned}}
  dense:
    model: *looped
    train: {dense_supervision: true}
  searched:
    task:
      teacherless: {choice: [false, true]}
      mask: {choice: [0, 0.5]}
      future_tokens: {int: [1, 3]}
      hard_weight: {choice: [1, 4]}
    model:
      depth: {int: [2, 6]}
      loop: {unrolls: {int: [1, 2]}}
    train:
      batch_size: {choice: [32, 64, 256]}
      lr: {log_uniform: [2e-3, 1e-2]}
      dense_supervision: {choice: [false, true]}

# One search keeps the study within half an hour. For a verdict on the last arm, add --set search.repeats=5.
search: {trials_per_arm: 8, startup_trials: 5}
# Until it escapes, a model that predicts future tokens has a higher loss than one that takes the shortcut.
asha: {first_rung: 0.75}
confirm: {seeds: 5, baseline: teacher_forced, margin: 0.05}

scales:
  smoke:
    budget: {flops: 1e9}
    model: {width: 16, mlp_width: 32}
    eval:
      examples: 32
      times: 2
      test: []
    search: {trials_per_arm: 2}
    confirm: {seeds: 1}
  long:
    question: At equal FLOPs, does predicting future tokens still beat teacher forcing on a larger graph, G(5,5)?
    notes:
      - reversed writes the path from the goal, on an eighth of the budget. It shows that this is enough to learn to follow edges.
    budget: {flops: 3e13}
    task: {degree: 5, length: 5}
    # Of the widths 32, 64 and 96, future_tokens did best at this one on the validation split, in a few runs of each.
    model: {width: 96, mlp_width: 192}
    train: {lr: 3e-3}
    eval: {times: 8, test: [], task: {min_length: 5}}
    arms:
      future_tokens: {task: {future_tokens: 4}}
      reversed: {task: {reverse: true}, budget: {times: 0.125}}
      large_batch: null
      hard_weight: null
      masked: null
      mixed_lengths: null
      looped: null
      dense: null
      searched: null
    confirm: {baseline: null, pairs: [[future_tokens, teacher_forced]]}
  paper:
    checkpoints: {keep: winners}
    budget: {flops: 1e16}
    task: {length: 5, encoding: published}
    model: {width: 384, mlp_width: 1536, heads: 6, depth: 6}
    train: {optimizer: adamw, lr: 1e-4, batch_size: 256}
    eval: {examples: 4096, times: 16, task: {min_length: 5}}
    arms.large_batch.train.batch_size: 2048
    arms.searched.train:
      batch_size: {choice: [128, 256, 2048]}
      lr: {log_uniform: [5e-5, 1e-3]}
    search: {trials_per_arm: 48, startup_trials: 16}
