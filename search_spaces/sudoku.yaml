question: Which way of training a loop learns Sudoku on the fewest FLOPs?
notes:
  - Each design is compared with the one before it. At its own unroll count, none applies more than 16 blocks to a grid.
budget: {flops: 1e11}
ladder: [0.125, 0.25, 0.5]

task: {kind: sudoku, size: 6}
objective: {metric: val/cells/accuracy}
eval:
  examples: 768
  times: 1
  test: [{unrolls: [4, 8, 16, 64]}]
model:
  width: {choice: [12, 16, 24]}
  mlp_ratio: 2
  mixer: mlp
  positions: none # an MLP across positions tells them apart by itself
  initial_state: zero
  input_injection: true
  unroll_norm: true
train:
  optimizer: muon
  batch_size: 16
  schedule: linear
  lr: {log_uniform: [5e-3, 3e-2]}

arms:
  untied:
    about: a stack of separate blocks
    model: {tied: false, loop: {unrolls: {choice: [6, 8, 12]}}}
  tied:
    about: one block in a loop
    model: {loop: {unrolls: {choice: [8, 12, 16]}}}
  dense:
    about: a loop with a loss on each unroll
    model: {loop: {unrolls: {choice: [8, 12, 16]}}}
    train: {dense_supervision: true}
  segments:
    about: a loop that takes a step every two unrolls
    model: {loop: {unrolls: 2}}
    train: {segments: 8}
  refill:
    about: segments, with solved puzzles leaving early
    model: {loop: {unrolls: 2}}
    train: {segments: 8, refill: true}

search: {trials_per_arm: 4, repeats: 6, max_repeats: 12, seed: 30}
asha: false # the rate falls to the end, so a high one is behind until then
confirm:
  seeds: 4
  pairs: [[tied, untied], [dense, tied], [segments, dense], [refill, segments]]
  target: 0.5
  span: 2.5

scales:
  smoke:
    budget: {flops: 1e9}
    ladder: [0.5]
    task: {size: 4}
    eval: {examples: 8, test: [{unrolls: [4, 16]}]}
    search: {trials_per_arm: 2, repeats: 1}
    confirm: {seeds: 2, span: null}
  ablations: # those of the Tiny Recursive Model, arXiv 2510.04871
    question: Which of the Tiny Recursive Model's choices help on Sudoku, at equal FLOPs?
    notes: Each design differs from refill in one choice.
    arms:
      untied: null
      tied: null
      dense: null
      segments: null
      averaged:
        about: with an average of the weights
        model: {loop: {unrolls: 2}}
        train: {segments: 8, refill: true, ema: {choice: [0.9, 0.97, 0.99]}}
      attention:
        about: with attention in place of the MLP across positions
        model: {mixer: attention, heads: 4, positions: grid, loop: {unrolls: 2}}
        train: {segments: 8, refill: true}
      one_step:
        about: with a gradient through the last unroll alone
        model: {loop: {unrolls: 2, backprop: 1}}
        train: {segments: 8, refill: true}
    ladder: [] # one_step would climb it in vain
    search: {repeats: 5, max_repeats: null, seed: 31}
    confirm: {seeds: 5, baseline: refill, target: null, span: null}
  long:
    question: How many 9×9 Sudokus does a loop solve that was trained in segments?
    notes: The design was chosen on the validation split, at a tenth of the budget.
    budget: {flops: 5e13}
    ladder: []
    task: {size: 9}
    eval: {times: 8, test: [{unrolls: [16, 32, 128, 512]}]}
    model: {width: 48}
    train: {batch_size: 32, lr: 6e-3}
    arms:
      untied: null
      tied: null
      dense: null
      segments: null
      refill: {model: {loop: {unrolls: 8, backprop: 4}}, train: {segments: 6}}
    search: {repeats: 1, max_repeats: null}
    confirm: {target: null, span: null}
  paper: # the Tiny Recursive Model's size and budget
    notes: Each design is compared with the one before it.
    budget: {flops: 2.4e18}
    ladder: [0.01, 0.1]
    task: {size: 9}
    eval: {examples: 4096, times: 10, test: [{unrolls: [42, 336, 1344]}]}
    model: {width: 512, depth: 2, mlp_ratio: 3, activation: swiglu, normalizer: rms, norm: post, unroll_norm: false}
    train: {optimizer: adamw, batch_size: 768, schedule: constant, ema: 0.999, lr: {log_uniform: [3e-5, 3e-4]}}
    arms.untied.model.loop: {unrolls: 7}
    arms.tied.model.loop: {unrolls: 21}
    arms.dense.model.loop: {unrolls: 21}
    arms.segments: {about: a loop that takes a step every 21 unrolls, model: {loop: {unrolls: 21, backprop: 7}}, train: {segments: 16}}
    arms.refill: {model: {loop: {unrolls: 21, backprop: 7}}, train: {segments: 16}}
    search: {repeats: 5, max_repeats: null}
    confirm: {seeds: 5, span: null}
    checkpoints: {keep: winners}
