# Run it with --set train.data=FILE, on a text of some tens of megabytes, so that no run sees it twice.
question: How many new layers is an unroll worth?
notes: Every model applies eight blocks between a first and a last one. With r unrolls, it has 8 / r different ones there.
fit: depth
budget: {flops: 1.2e12}
ladder: [0.125, 0.25, 0.5]

task: {kind: text, context: 64, held_out: 0.01}
eval:
  times: 1
  most_examples: {val: 256, test: 1024}
model: {stem: 1, coda: 1, mlp_ratio: 2, heads: 2, positions: rotary}
train:
  optimizer: muon
  batch_size: 16
  schedule: linear
  lr: {log_uniform: [0.014, 0.05]}
sweep: {model.width: [12, 16, 24, 32, 40]}

arms:
  unrolls_1: {model: {depth: 8}}
  unrolls_2: {model: {depth: 4, loop: {unrolls: 2}}}
  unrolls_4: {model: {depth: 2, loop: {unrolls: 4}}}
  unrolls_8: {model: {depth: 1, loop: {unrolls: 8}}}

search: {trials_per_arm: 3, startup_trials: 3, seed: 1}
asha: false
confirm: {seeds: 1, metric: test/loss}
checkpoints: {keep: winners}

scales:
  smoke:
    budget: {flops: 6e9}
    ladder: [0.25, 0.5]
    eval: {most_examples: {val: 16, test: 16}}
    sweep: {model.width: [8, 16]}
    arms: {unrolls_2: null, unrolls_8: null}
    search: {trials_per_arm: 1}
  paper:
    notes: Every model applies sixteen blocks between two first and two last ones. With r unrolls, it has 16 / r different ones there.
    budget: {flops: 4e18}
    ladder: [0.125, 0.25, 0.5]
    task: {context: 1024, tokenizer: openai-community/gpt2, held_out: 0.002}
    eval: {times: 4, most_examples: {val: 512, test: 2048}}
    model: {stem: 2, coda: 2, mlp_ratio: 4, heads: 8, tie_embeddings: true}
    train: {batch_size: 32, lr: {log_uniform: [1e-3, 1e-2]}}
    sweep: {model.width: [192, 256, 384, 512]}
    arms.unrolls_1.model.depth: 16
    arms.unrolls_2.model.depth: 8
    arms.unrolls_4.model.depth: 4
    arms.unrolls_8.model.depth: 2
