question: Random settings from joint_search's space, each run to its end, as a table for search.py.
preset: quick
set: {data.tasks: 4, data.test_per_class: 1}
space:
  lora.rank: {low: 2, high: 32, log: true}
  train.lr: {low: 5.0e-4, high: 2.0e-2, log: true}
  train.head_lr: {low: 2.0e-3, high: 0.1, log: true}
  projector.kind: [drs, gpm, irgp]
  projector.epsilon: {low: 0.9, high: 0.999}
  projector.gain: {low: 0.03, high: 1, log: true}
  projector.zeta: {low: 0.5, high: 0.99}
  projector.beta: {low: 0.1, high: 100, log: true}
  lms.weight: {low: 0.03, high: 3, log: true}
  gms.weight: {low: 0.1, high: 10, log: true}
  gms.tau: {low: 0.01, high: 1, log: true}
search: random
trials: 140
heads_per_trial: 1
keep_gb: 0
confirm: {top: 1, seeds: [1], defaults: false}
