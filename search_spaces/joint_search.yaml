question: Can a search over all the settings at once beat the defaults?
search: tpe
trials: 24
prune: true
seeds: [1993]
when:
  vit:
    # A trial drops the keys that it does not read: the gain belongs to drs, and ζ and β to irgp.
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
      # Each trial tries four pairs of these on its one training.
      gms.weight: {low: 0.1, high: 10, log: true}
      gms.tau: {low: 0.01, high: 1, log: true}
  small-net:
    set: {method: irgp}
    space:
      train.lr: {low: 3.0e-3, high: 0.1, log: true}
      projector.epsilon: {low: 0.9, high: 0.999}
      projector.zeta: {low: 0.5, high: 0.99}
      projector.beta: {low: 0.1, high: 10, log: true}
