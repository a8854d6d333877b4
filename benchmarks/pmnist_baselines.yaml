# grlora study benchmarks/pmnist_baselines.yaml
question: Which settings suit each baseline on PMNIST?
preset: pmnist
set: {eval.every: 0}
# One epoch first, because it is cheap; then the protocol's five, around the best of those (but for A-GEM, the dearest).
variants:
  ewc: {method: ewc, train.epochs: 1, train.lr: [0.01, 0.03], ewc.weight: [3, 10, 30]}
  owm: {method: owm, train.epochs: 1, train.lr: [0.03, 0.1], owm.alpha: [0.003, 0.03, 0.3]}
  er: {method: er, train.epochs: 1, train.lr: [0.01, 0.03, 0.1]}
  joint: {method: joint, train.epochs: 1, train.lr: [0.01, 0.03]}
  a-gem: {method: a-gem, train.epochs: 1, train.lr: [0.01, 0.03, 0.1]}
  ewc, longer: {method: ewc, train.epochs: 5, train.lr: [0.01, 0.03], ewc.weight: [10, 30]}
  joint, longer: {method: joint, train.epochs: 5, train.lr: 0.01}
  er, longer: {method: er, train.epochs: 5, train.lr: 0.01}
  owm, longer: {method: owm, train.epochs: 5, train.lr: 0.01, owm.alpha: 0.03}
