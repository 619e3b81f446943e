# Run it on any text, with --set train.data=FILE.
question: At equal training FLOPs, does a language model gain from looping its blocks?
notes:
  - Every design applies four blocks to a token and searches the same widths. They differ in which blocks share their weights.
  - The target suits tiny Shakespeare by characters. Another confirm.target needs no further training.
budget: {flops: 1e12}
ladder: [0.125, 0.25, 0.5]

task: {kind: text, context: 64}
eval:
  times: 4
  test:
    - {unrolls: [1, 2, 3, 4, 8]}
    - {exit: {confidence: [0.5, 0.9], per_token: true}, unrolls: 2}
    - {exit: {kl: 0.1, per_token: true}, unrolls: 4}
model:
  width: {choice: [24, 32, 48, 64]}
  mlp_ratio: 2
  heads: 2
  positions: rotary
  loop: {unrolls: 2}
train:
  optimizer: muon
  batch_size: 16
  schedule: linear
  lr: {log_uniform: [6e-3, 4e-2]}

arms:
  stack:
    about: a stack of separate blocks
    model: {depth: 2, tied: false}
  whole_loop:
    about: a loop over all of its blocks
    model: {depth: 2}
  looped_middle:
    about: a loop between blocks that run once
    model: {stem: 1, depth: 1, coda: 1}

search: {trials_per_arm: 5, repeats: 5, seed: 29}
confirm: {seeds: 5, metric: test/loss, baseline: stack, target: 1.85}

scales:
  smoke:
    budget: {flops: 4e9}
    ladder: [0.5]
    search: {trials_per_arm: 2, repeats: 1}
    confirm: {seeds: 2}
  long:
    budget: {flops: 1.6e13}
    ladder: [0.0625, 0.125, 0.25, 0.5]
    model: {width: {choice: [48, 64, 96, 128]}, heads: 4}
    train: {batch_size: 32, lr: {log_uniform: [3e-3, 3e-2]}}
    search: {trials_per_arm: 8}
    confirm: {target: 1.7}
  paper:
    budget: {flops: 1e18}
    ladder: [0.01, 0.1]
    task: {context: 1024, tokenizer: openai-community/gpt2, held_out: 0.005}
    eval: {test: [{unrolls: [1, 2, 4, 8]}, {exit: {kl: [0.01, 0.1], per_token: true}, unrolls: 4}]}
    model: {width: {choice: [256, 512, 768]}, mlp_ratio: 4, heads: 8, tie_embeddings: true, loop: {unrolls: 4}}
    train: {batch_size: 32, lr: {log_uniform: [5e-4, 1e-2]}}
    arms.stack.model.depth: 3
    arms.whole_loop.model.depth: 3
    arms.looped_middle.model: {stem: 2, depth: 2, coda: 2}
    notes: Every arm applies twelve blocks to a token, so they differ only in which of those share their weights.
    search: {trials_per_arm: 8, repeats: 3}
    confirm: {seeds: 3, target: null}
    checkpoints: {keep: winners}
