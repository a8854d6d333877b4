# grlora study benchmarks/pmnist_ewc.yaml
question: Which rate keeps EWC steady on PMNIST?
# The best of pmnist_baselines.yaml, a constant 0.03, can end a task on a very bad step. One seed does not show that.
preset: pmnist
set: {method: ewc, ewc.weight: 10, eval.every: 0}
variants:
  constant: {train.lr: 0.01, train.schedule: constant}
  cosine: {train.lr: 0.03, train.schedule: cosine}
seeds: [1993, 1996, 1997]
