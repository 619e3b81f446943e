question: At equal FLOPs and tuning, how do the published looped models and chain of thought do at pointer chasing?
notes:
  - Each arm is a small model with its source's mechanism, and not the source's model. The space file lists the departures.
  - An arm that fails here is no evidence against its source, which had other tasks and far more compute.
budget: {flops: 1.5e11}

task: {kind: pointer, states: 9, max_hops: 4}
# On a cycle only the hop count modulo 9 matters. Training has 1 to 4, and the test also 6, 8 and 7.
eval:
  times: 4
  test:
    - {mapping: cycle, hops: [2, 4, 6, 8, 43], examples: 256}
    - {exit: {confidence: [0.5, 0.9, 0.99], kl: 0.001}}
# Every arm keeps learned positions, as a table's entries are known by their places.
model:
  width: {choice: [24, 32]}
  mlp_ratio: 2
  heads: 2
train:
  optimizer: muon
  batch_size: 32
  lr: {log_uniform: [3e-3, 1.5e-2]}

arms:
  fixed:
    model: {depth: 4}

  # Dehghani et al., arXiv 1807.03819. Ours halts only the answer, mixes logits, and has learned unroll embeddings.
  universal:
    model:
      unroll_embeddings: true
      loop: {kind: halting, rule: act, max_unrolls: 6}

  # Banino et al., arXiv 2107.05407. Ours halts at the median, and not at random.
  ponder:
    model:
      input_injection: true
      loop: {kind: halting, rule: ponder, max_unrolls: 6}

  # Zhu et al., arXiv 2510.25741. Ours loops one block, has no second stage for the gate, and keeps one penalty.
  ouro:
    model:
      normalizer: rms
      activation: swiglu
      unroll_norm: true
      loop: {kind: halting, rule: entropy, max_unrolls: 4}

  # Geiping et al., arXiv 2502.05171, has 2 + 4 + 2 blocks, a mean of 33 unrolls, and gradients in the last 8.
  huginn:
    model:
      stem: 1
      coda: 1
      norm: sandwich
      normalizer: rms
      activation: swiglu
      input_injection: concat
      initial_state: random
      loop: {kind: dynamic, distribution: poisson, mean_unrolls: 4, max_unrolls: 8, backprop: 3}

  # Bansal et al., arXiv 2202.05826, is convolutional, has no norm, and runs 30 unrolls.
  deep_thinking:
    model:
      input_injection: concat
      loop: {unrolls: 5}
    train: {progressive: 0.5}

  # Our own baseline, as the comparisons that we know of are theorems: a causal model writes each hop out.
  chain_of_thought:
    task: {scratchpad: true}
    model: {depth: 1}

  # The winner of length_generalization.
  frozen_context:
    task: {hop_token: false}
    model:
      frozen_context: true
      unroll_norm: true
      input_injection: true
      loop: {kind: aligned}
    train: {dense_supervision: true}

search: {trials_per_arm: 4, startup_trials: 4, repeats: 5}
asha: {first_rung: 0.5}
confirm: {seeds: 5, metric: test/accuracy, baseline: fixed, margin: 0.02}
checkpoints: {keep: winners}

scales:
  smoke:
    budget: {flops: 4e8}
    eval:
      examples: 16
      times: 2
      test: [{mapping: cycle, hops: 8}, {exit: {confidence: 0.5}}]
    search: {trials_per_arm: 1, repeats: 1}
    confirm: {seeds: 2}
  paper:
    budget: {flops: 2.19e15}
    task: {states: 64, max_hops: 8}
    eval:
      examples: 4096
      times: 16
      test:
        - {mapping: cycle, hops: [4, 8, 16, 40]}
        - {exit: {confidence: [0.5, 0.9, 0.99], kl: 0.001}}
    model: {width: {choice: [128, 192]}, mlp_ratio: 4, heads: 4}
    train:
      batch_size: {choice: [128, 256]}
      lr: {log_uniform: [3e-4, 5e-3]}
    arms.fixed.model.depth: 8
    arms.universal.model.loop.max_unrolls: 16
    arms.ponder.model.loop.max_unrolls: 20
    arms.ouro.model.depth: 2
    arms.huginn.model: {stem: 2, depth: 4, coda: 2, loop: {mean_unrolls: 33, max_unrolls: 64, backprop: 8}}
    arms.deep_thinking.model.loop.unrolls: 30
    arms.chain_of_thought.model.depth: 2
    search: {trials_per_arm: 12}
