# Run it on any text, with --set train.data=FILE. Another model is --set model.source=NAME, with ranges for its layers.
question: Does repeating some middle layers of a frozen pretrained model lower its loss?
budget: {steps: 0}

task: {kind: text, context: 128}
eval:
  most_examples: {val: 24, test: 128}
model: {kind: pretrained, source: HuggingFaceTB/SmolLM2-135M}

arms:
  original:
    about: the model as it was published
  looped:
    about: the same model with one to four of its layers run twice
    model:
      stem: {int: [4, 25]}
      depth: {int: [1, 4]}
      loop: {unrolls: 2}
      update: damped
      step_size: {uniform: [0.3, 1]}

search: {trials_per_arm: 16, startup_trials: 8, repeats: 5}
confirm: {metric: test/loss, baseline: original}

scales:
  smoke:
    eval: {most_examples: {val: 1, test: 2}}
    search: {trials_per_arm: 2, repeats: 1}
  heal:
    question: At equal training FLOPs, does a model that has lost some layers recover sooner if its middle loops?
    notes: Only the four layers after the cut train. The uncut model trains the same four, to show what the text alone gives.
    budget: {flops: 6e12}
    ladder: [0.25]
    eval: {times: 1, most_examples: {val: 12, test: 64}}
    train: {batch_size: 2, schedule: linear, lr: {log_uniform: [2e-4, 4e-3]}}
    stages: [{freeze: [embeddings, stem, coda, head]}]
    arms:
      original: null
      looped: null
      cut:
        about: the model without its layers 12 to 17
        model: {stem: 12, skip: 6, depth: 4}
      cut_looped:
        about: the cut model with the four layers after the cut run twice
        model: {stem: 12, skip: 6, depth: 4, loop: {unrolls: 2}}
      uncut:
        about: the whole model
        model: {stem: 18, depth: 4}
    search: {trials_per_arm: 3, startup_trials: 3, seed: 1}
    asha: false
    confirm: {baseline: cut}
    checkpoints: {keep: winners}
  paper:
    question: At equal training FLOPs, does a model that has lost some layers recover sooner if its middle loops?
    notes: Only the four layers after the cut train. The uncut model trains the same four, to show what the text alone gives.
    budget: {flops: 1e17}
    task: {context: 1024, held_out: 0.01}
    eval: {times: 4, most_examples: {val: 128, test: 1024}}
    model: {source: HuggingFaceTB/SmolLM2-1.7B}
    train: {batch_size: 16, micro_batch: 4, schedule: linear, lr: {log_uniform: [3e-5, 1e-3]}}
    stages: [{freeze: [embeddings, stem, coda, head]}]
    arms:
      original: null
      looped: null
      cut:
        about: the model without its layers 10 to 13
        model: {stem: 10, skip: 4, depth: 4}
      cut_looped:
        about: the cut model with the four layers after the cut run twice
        model: {stem: 10, skip: 4, depth: 4, loop: {unrolls: 2}}
      uncut:
        about: the whole model
        model: {stem: 14, depth: 4}
    search: {trials_per_arm: 4, startup_trials: 4, repeats: 4}
    confirm: {baseline: cut, seeds: 4}
    checkpoints: {keep: winners}
