question: Trained to predict the next token, does a transformer find a path, or only follow edges?
notes:
  - After Bachmann and Nagarajan, arXiv 2403.06963. The published figures are for G(2,5), and from a secondary source.
  - The laptop size shows each edge as one token. The paper scale has the published three.
budget: {steps: 600}

task: {kind: path_star, degree: 2, length: 4, labels: 50, encoding: compact}
model: {width: 64, mlp_width: 128, heads: 4, depth: 3}
train: {optimizer: muon, lr: 5e-3}
eval:
  times: 6
  test: [{temperature: [0.5, 1, 2], samples: 8, examples: 256}]
# The arms' losses are of different things, so only the path that a model writes by itself compares them.
objective: {metric: val/accuracy}

arms:
  teacher_forced:
    published: {scores: {test/accuracy: 0.498}}
  teacherless:
    task: {teacherless: true}
  reversed:
    task: {reverse: true}

asha: false
confirm: {seeds: 5, baseline: teacher_forced}

scales:
  smoke:
    budget: {steps: 4}
    eval:
      examples: 64
      times: 2
      test: [{temperature: 1, samples: 2}]
    confirm: {seeds: 2}
  long:  # do the failures last?
    ladder: [8]
  paper:
    budget: {steps: 78_000}  # 100 passes over the examples, which is our choice
    task: {length: 5, encoding: published}
    model: {width: 384, mlp_width: 1536, heads: 6, depth: 6}
    train: {optimizer: adamw, lr: 1e-4, batch_size: 256, examples: 200_000}
    eval: {examples: 4096, times: 25}
