question: Which bases make a Collatz step easy to learn, and does that survive padding and the other digit order?
notes:
  - After Gomezjurado, arXiv 2604.13082v1. The arms take equal steps, so a smaller base, with its longer numbers, spends more FLOPs.
budget: {steps: 700}

task: {kind: collatz, largest: 10_000}
model: {kind: encoder_decoder, width: 32, mlp_width: 64, heads: 2}
train: {lr: 5e-3, clip: 5}
eval:
  examples: 512
  times: 7
  threshold: {value: 0.7}

arms:
  natural:
    sweep: {task.base: [4, 6, 8, 9, 10, 12, 16, 18, 27, 32, 36, 48]}
  natural-base_2: {task: {base: 2}, published: {scores: {test/accuracy: 0}}}
  natural-base_3: {task: {base: 3}, published: {scores: {test/accuracy: 0.458}}}
  natural-base_24: {task: {base: 24}, published: {scores: {test/accuracy: 0.998}}}
  padded:
    task: {padded: true}
    sweep: &varied {task.base: [2, 3, 8]}
  least_first:
    task: {order: least_first}
    sweep: *varied
  padded_least_first:
    task: {padded: true, order: least_first}
    sweep: *varied
  longer:  # are the hard bases only slow?
    budget: {times: 6}
    sweep: {task.base: [2, 3]}

asha: false  # it would stop a trial for sitting on a plateau
confirm:
  seeds: 5
  pairs:
    - [natural-base_3, natural-base_24]
    - [natural-base_2, natural-base_8]
    - [padded-base_2, natural-base_2]
    - [least_first-base_2, natural-base_2]
    - [longer-base_2, natural-base_2]
    - [longer-base_3, natural-base_3]

scales:
  smoke:
    budget: {steps: 1}
    model: {encoder: {depth: 1}, decoder: {depth: 1}}
    eval: {examples: 16, times: 1, threshold: null}
    confirm: {seeds: 1}
  paper:
    checkpoints: {keep: last}
    budget: {steps: 200_000}
    task: {test_tenths: 5}
    model: {width: 256, mlp_width: 1024, heads: 8, encoder: {depth: 6}, decoder: {depth: 6}}
    train: {lr: 1e-4, batch_size: 1000, warmup: 0.02}
    eval: {examples: 5000, times: 100}
    arms.longer.budget.times: 2.5  # the source's longest runs
    confirm: {seeds: 10}
